"""Links, the Back button and filters, in a real TensorBoard and browser."""

import jax.numpy as jnp
import pytest
from flax import nnx
from playwright.sync_api import expect

from nnxprof._cli import main
from support import corpus, simulation
from support.browser import open_tab
from support.dashboard import button, panel, row, tab, visit_every_view
from support.dashboard_fixtures import record
from support.traces import profile_of


def capture_of(logdir, run):
    return f"{run}/{next((logdir / run / 'plugins' / 'profile').iterdir()).name}"


def test_back_undoes_a_filter_and_then_a_selection(page, address, logdir):
    frame = open_tab(page, address, capture=capture_of(logdir, "even"), module="Net")
    row(frame, "Net/head").click()
    frame.get_by_label("Filter by phase").select_option("backward")
    expect(panel(frame)).to_contain_text("Net/head has no op in this part")

    page.go_back()
    expect(panel(frame).get_by_role("heading")).to_have_text("Net/head")
    page.go_back()
    expect(panel(frame).get_by_role("heading")).to_have_text("Net")


def test_a_link_keeps_the_grouping_the_chart_and_the_search(page, address, logdir):
    frame = open_tab(page, address, capture=capture_of(logdir, "even"))
    frame.get_by_text("Roofline", exact=True).click()
    frame.get_by_role("searchbox").fill("Net/layers.*/up ×4")
    expect(row(frame, "Net/layers.3/up")).to_be_visible()
    expect(row(frame, "Net/head")).to_be_hidden()
    frame.get_by_text("By class", exact=True).click()
    page.wait_for_url("**grouping*")

    page.reload()

    frame = page.wait_for_selector('iframe[src*="name=nnxprof"]').content_frame()
    expect(frame.get_by_role("searchbox")).to_have_value("Net/layers.*/up ×4")
    for name in ("Roofline", "By class"):
        expect(button(frame, name)).to_have_attribute("aria-pressed", "true")


def test_the_notes_collapse_and_the_header_follows_the_filters(page, address, logdir):
    frame = open_tab(page, address, capture=capture_of(logdir, "uneven"))
    expect(frame.locator(".summary")).to_contain_text("6 steps")
    button(frame, "Hide").click()
    expect(frame.get_by_label("Warnings and findings")).to_be_hidden()
    frame.get_by_role("button", name="Show").first.click()
    expect(frame.locator(".notes")).to_contain_text("layers.2")

    frame.get_by_label("Filter by step").select_option("1")

    expect(frame.locator(".summary")).to_contain_text("1 step")


def test_the_panel_splits_a_real_modules_time_by_function(page, address, logdir):
    frame = open_tab(page, address, capture="deep/gpt/first", module="GPT/blocks.0/attn")

    tab(frame, "Functions").click()

    expect(frame.get_by_label("Self time by function")).to_contain_text("dot_product_attention")
    expect(frame.get_by_label("Self time by line")).to_contain_text(".py:")


def test_a_diff_as_a_file_opens_on_the_comparison(page, logdir, tmp_path):
    file = tmp_path / "diff.html"
    main(
        ["diff", str(logdir / "even"), str(logdir / "uneven"), "--format", "html", "-o", str(file)]
    )

    page.goto(file.as_uri())

    expect(page.locator(".verdict h2")).to_contain_text("Net/layers.2/up is 3.7× slower (+8.00 ms")
    expect(row(page, "Net/layers.2/up")).to_contain_text("3.7× slower")
    tab(page, "Modules").click()
    expect(row(page, "Net/head")).to_be_visible()


class Block(nnx.Module):
    def __init__(self, hidden):
        self.up = nnx.Linear(256, hidden, rngs=nnx.Rngs(0))
        self.down = nnx.Linear(hidden, 256, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


def test_one_wider_block_of_twelve_is_badged_and_selected(page, tmp_path):
    model = nnx.Sequential(*(Block(4096 if n == 7 else 512) for n in range(12)))
    record(tmp_path, nnx.jit(lambda model, x: model(x)), model, jnp.ones((512, 256)))
    main(["report", str(tmp_path), "--format", "html", "-o", str(tmp_path / "report.html")])

    page.goto((tmp_path / "report.html").as_uri())

    expect(panel(page).get_by_role("heading")).to_contain_text("Sequential/layers.7")
    expect(page.get_by_role("row", selected=True).get_by_text("slow", exact=True)).to_be_visible()


@pytest.mark.parametrize("name", ["h100-triton.fsdp", "v6e.tensor"])
def test_every_view_of_an_accelerators_program(page, tmp_path, name):
    profile = profile_of(simulation.trace_of(corpus.read(name)), folder=tmp_path)

    visit_every_view(page, profile, tmp_path)


def test_swap_keeps_the_program(page, address, logdir):
    sides = {"capture": capture_of(logdir, "uneven"), "baseline": capture_of(logdir, "even")}
    frame = open_tab(page, address, **sides, view="compare", program="jit_step")
    expect(frame.locator(".verdict h2")).to_contain_text("slower")

    button(frame, "Swap").click()

    expect(frame.locator(".verdict h2")).to_contain_text("faster")
    expect(frame.get_by_label("Filter by program")).to_have_value("jit_step")


def test_the_memory_view_has_a_column_for_the_outputs(page, address):
    frame = open_tab(page, address, capture="deep/gpt/first", view="memory")

    expect(frame.get_by_role("columnheader", name="Inputs")).to_be_attached()
    expect(frame.get_by_role("columnheader", name="Outputs")).to_be_attached()
