"""Links, the Back button and filters, in a real TensorBoard and browser."""

import math

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from playwright.sync_api import expect

import nnxprof
from nnxprof._cli import main
from support import corpus, simulation
from support.browser import open_tab, tensorboard
from support.dashboard import button, misplaced, panel, row, stack_trace, tab, visit_every_view
from support.dashboard_fixtures import record
from support.traces import call, op, profile_of, save, step, tpu_trace

pytestmark = pytest.mark.long


def capture_of(logdir, run):
    return f"{run}/{next((logdir / run / 'plugins' / 'profile').iterdir()).name}"


def test_back_undoes_a_filter_and_then_a_selection(page, address, logdir):
    frame = open_tab(page, address, capture=capture_of(logdir, "even"), module="Net")
    row(frame, "Net/head").click()
    frame.get_by_label("Filter by phase").select_option("backward")
    expect(panel(frame).get_by_role("heading")).to_contain_text("up")  # The head has no such op.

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

    for name in ("Inputs", "Outputs"):
        expect(frame.get_by_role("columnheader", name=name)).to_be_in_viewport(ratio=1)


def test_ops_follow_the_step_and_menus_have_the_users_numbers(page, tmp_path):
    ops = [op("add.1", "Net", at=100 * n + 1, ms=n + 1, run=n) for n in range(3)]
    marks = [
        x for n in range(3) for x in (*step(1000 + n, 100 * n, 99), *call("step", 100 * n + 0.5))
    ]
    save(tpu_trace(*ops, host=marks), tmp_path / "run")
    with tensorboard("--logdir", tmp_path) as address:
        frame = open_tab(page, address, module="Net")
        listed = frame.get_by_role("tabpanel", name="Ops")
        expect(listed).to_contain_text("2.00 ms")

        frame.get_by_label("Filter by step").select_option(label="Step 1002")

        expect(listed).to_contain_text("3.00 ms")
        tab(frame, "IR").click()
        expect(frame.get_by_role("tabpanel", name="IR")).to_contain_text("3.00")
        tab(frame, "Timeline").click()
        shown = frame.get_by_label("Time shown").inner_text()
        frame.get_by_label("Filter by step").select_option(label="Step 1000")
        expect(frame.get_by_label("Time shown")).not_to_have_text(shown)
        page.goto("about:blank")


def test_the_default_baseline_is_never_a_later_capture(page, address, logdir):
    frame = open_tab(page, address, capture=capture_of(logdir, "uneven"), view="compare")
    expect(frame.get_by_role("combobox", name="Before")).to_have_value(capture_of(logdir, "even"))

    page.goto("about:blank")
    frame = open_tab(page, address, capture=capture_of(logdir, "even"), view="compare")

    expect(frame.get_by_role("combobox", name="Before")).to_have_value(capture_of(logdir, "broken"))
    expect(frame.get_by_role("alert")).to_be_visible()
    page.problems = [text for text in page.problems if "400" not in text]  # It cannot be read.


def test_only_what_changed_keeps_a_change_that_has_no_noise(page, tmp_path):
    for name, hidden in (("before", 8), ("after", 16)):
        with nnxprof.trace(tmp_path / name):  # One step, so no time is judged.
            model = nnx.Sequential(Block(8), Block(hidden))
            nnx.jit(lambda model, x: model(x))(model, jnp.ones((4, 256)))
    file = tmp_path / "diff.html"
    main(
        [
            "diff",
            *(str(tmp_path / x) for x in ("before", "after")),
            "--format",
            "html",
            "-o",
            str(file),
        ]
    )
    page.set_viewport_size({"width": 900, "height": 800})
    page.goto(file.as_uri())

    page.get_by_label("Only what changed").check()

    expect(row(page, "Sequential/layers.1/up")).to_contain_text("2.06k → 4.11k")
    expect(row(page, "Sequential/layers.0/up")).to_be_hidden()
    assert misplaced(page) == []


def test_the_timeline_says_that_more_devices_lie_below(page, tmp_path):
    (file := tmp_path / "report.html").write_text(
        profile_of(stack_trace(devices=16), folder=tmp_path).to_html()
    )
    page.goto(file.as_uri())
    tab(page, "Timeline").click()

    button(page, "More tracks ↓").click()

    expect(button(page, "Top ↑")).to_be_visible()


def test_a_few_slow_steps_brand_no_layer(page, tmp_path):
    ops = [
        op(f"add.{n}", f"[Net]/layers.{n}[Layer]", 1000 * run + 200 * n, ms, run=run)
        for run in range(8)
        for n in range(4)
        for ms in [172 if (n, run) in ((2, 3), (2, 4)) else 2]
    ]
    (file := tmp_path / "report.html").write_text(
        profile_of(tpu_trace(*ops), folder=tmp_path).to_html()
    )

    page.goto(file.as_uri())

    expect(page.locator(".tree .badge").first).to_have_text("×4")
    expect(page.locator(".tree .badge.warning")).to_have_count(0)


class Level(nnx.Module):
    def __init__(self):
        self.fc = nnx.Linear(256, 256, rngs=nnx.Rngs(0))

    def __call__(self, x, skip=0):
        return self.fc(x + skip)


class Encoder(nnx.Module):
    def __init__(self):
        self.a, self.b = Level(), Level()

    def __call__(self, x):
        return (skip := self.a(x)), self.b(skip)


class Decoder(Encoder):
    def __call__(self, skip, x):
        return self.b(self.a(x), skip)


class UNet(nnx.Module):
    def __init__(self):
        self.down, self.up = Encoder(), Decoder()
        self.middle = jax.tree.map(lambda *x: jnp.stack(x), Level(), Level(), Level())

    def __call__(self, x):
        skip, x = self.down(x)
        x = nnx.scan(lambda x, level: level(x), out_axes=nnx.Carry)(x, self.middle)
        return self.up(skip, x)


def test_a_skip_is_drawn_end_to_end_and_a_scanned_stack_is_marked(page, tmp_path):
    with nnxprof.trace(tmp_path) as recording:
        nnx.jit(lambda model, x: model(x))(UNet(), jnp.ones((8, 256)))
    (file := tmp_path / "report.html").write_text(recording.profile.to_html())
    page.goto(file.as_uri())
    tab(page, "Graph").click()

    def box(path):
        return page.locator(f'.module[data-path="UNet/{path}"]')

    for path in ("down", "up"):
        if "open" not in box(path).get_attribute("class"):
            box(path).locator(".toggle").first.dispatch_event("click")
    expect(box("middle")).to_contain_text("×3")
    expect(box("up/b")).to_be_attached()
    start, end = (box(path).locator("rect").first.bounding_box() for path in ("down/a", "up/b"))
    pieces = page.evaluate(_ENDS_OF_EDGES)  # An edge has one for each box that it crosses.
    reached = [piece[2:] for piece in pieces if touches(start, *piece[:2])]
    for point in reached:
        reached += [x[2:] for x in pieces if math.dist(x[:2], point) < 1 and x[2:] not in reached]
    assert any(touches(end, *point) for point in reached)


_ENDS_OF_EDGES = """() => [...document.querySelectorAll(".edge path")].map((path) =>
  [0, path.getTotalLength()].flatMap((at) => {
    const { x, y } = path.getPointAtLength(at).matrixTransform(path.getScreenCTM());
    return [x, y];
  }))"""


def touches(box, x, y):
    return -9 < x - box["x"] < box["width"] + 9 and -9 < y - box["y"] < box["height"] + 9
