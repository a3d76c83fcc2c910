"""What the dashboard shows agrees with the terminal, with its address and with its menus."""

import json
import re
import shutil
import time

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from playwright.sync_api import expect

import nnxprof
from nnxprof.report.dashboard.views import answer
from support.browser import open_tab, tensorboard
from support.dashboard import SAVED, THROUGH_BOXES, button, panel, row, stack_trace, tab
from support.folders import ROOT
from support.plans import save_corpus_plan
from support.traces import op, save, tpu_trace

pytestmark = pytest.mark.long

STACK, SERVING = f"stack/{SAVED}", f"serving/{SAVED}"

CUT_OFF = """(x) => {
  const text = document.createRange();
  text.selectNodeContents(x);
  const room = x.closest("td, li").getBoundingClientRect();
  return text.getBoundingClientRect().right > room.right + 1;
}"""


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(32, 8, rngs=nnx.Rngs(0))
        self.blocks = nnx.List(nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(12))
        keys = jax.random.split(jax.random.key(0), 20)
        self.stack = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in reversed(self.blocks):
            x = block(x)
        x = nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)(x, self.stack)
        return self.embed.attend(x)


def record(folder, call, python=False):
    options = jax.profiler.ProfileOptions()
    options.session_id, options.python_tracer_level = "first", int(python)
    with nnxprof.trace(folder, profiler_options=options, skip=1, steps=3) as recording:
        for _ in range(4):
            jax.block_until_ready(call())
            time.sleep(0.05)
            recording.step()
    return recording.profile


@pytest.fixture(scope="module")
def served(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    save(stack_trace(), root / "stack")
    decode = [op("add.1", "Net", at=10 + n, program="decode", run=n) for n in range(3)]
    save(tpu_trace(op("add.1", "Net", at=0, ms=9, program="prefill"), *decode), root / "serving")
    save_corpus_plan("h100-cublas.tensor", root / "too-large", usable_bytes=1000)
    for name in ("sharded", "h200"):
        (folder,) = (ROOT / "demo_logs" / name / "plugins/profile").iterdir()
        shutil.copytree(folder, root / name / "plugins/profile/first")
    model, tokens, layer = Tied(), jnp.zeros(4, jnp.int32), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    jitted = nnx.jit(lambda model, tokens: model(tokens))
    record(root / "tied", lambda: jitted(model, tokens))
    record(root / "eager", lambda: layer(jnp.ones(4)))
    with tensorboard("--logdir", root) as address:
        yield address


@pytest.fixture
def page(page):
    """The other files show these views in the light."""
    page.emulate_media(color_scheme="dark")
    return page


@pytest.mark.devices(4)
def test_compare_shows_collectives_and_whole_specs(page, tmp_path, nnxprof_command):
    mesh = jax.make_mesh((2, 2), ("data", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    for name, spec in (("wrong", jax.P(("data", "tp"), None)), ("fixed", jax.P(None, "tp"))):
        layer, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), jnp.ones((8, 64))
        layer.kernel.set_value(jax.device_put(layer.kernel[...], jax.NamedSharding(mesh, spec)))
        step = jax.jit(lambda model, x: model(x).sum())
        record(tmp_path / name, lambda: step(layer, x))  # noqa: B023
    sides, file = (tmp_path / "wrong", tmp_path / "fixed"), tmp_path / "diff.html"
    nnxprof_command("diff", *sides, "--format", "html", "-o", file)
    (sent,) = re.findall(r"collectives (\S+ \w+ → \S+ \w+)", str(nnxprof.diff(*sides)))

    page.goto(file.as_uri())

    expect(page.locator(".verdict")).to_contain_text(f"collectives {sent}")
    expect(row(page, "Linear")).to_contain_text(f"{sent.partition(' →')[0]} → 0 B")
    change = page.get_by_label("Sharded differently").locator("code")
    expect(change).to_have_text("kernel P(('data', 'tp'), None) → P(None, 'tp')")
    assert not change.evaluate(CUT_OFF)


def test_shardings_weights_have_their_whole_specs(page, served):
    specs = open_tab(page, served, capture="sharded/first", view="sharding").locator(".spec")

    expect(specs.first).to_contain_text("'tp'")
    assert not any(spec.evaluate(CUT_OFF) for spec in specs.all())


def test_a_plan_is_called_predicted_and_leads_with_not_fitting(page, served):
    frame = open_tab(page, served, capture="too-large/first")

    expect(frame.locator(".notes li").first).to_contain_text("more than a device has")
    expect(frame.get_by_label("Capture").locator(":checked")).to_have_text("Plan: too-large/first")
    expect(panel(frame)).to_contain_text("Predicted")
    assert not re.search(r"estimated|\bran\b", panel(frame).inner_html())


def test_all_programs_and_the_panels_tab_outlast_a_reload(page, served):
    frame = open_tab(page, served, capture=SERVING)
    frame.get_by_label("Filter by program").select_option("")
    tab(frame, "IR").click()
    page.wait_for_url(re.compile("tab=IR"))

    page.reload()

    frame = page.wait_for_selector('iframe[src*="name=nnxprof"]').content_frame()
    expect(tab(frame, "IR")).to_have_attribute("aria-selected", "true")
    expect(frame.get_by_label("Filter by program")).to_have_value("")


def test_the_timeline_follows_back_and_the_chosen_step(page, served):
    frame = open_tab(page, served, capture=STACK, view="timeline", step="4")
    shown = frame.get_by_label("Time shown")
    whole = shown.inner_text()

    def zoom():
        for _ in range(2):
            before = page.url
            frame.get_by_label("Timeline", exact=True).last.press("+")
            page.wait_for_url(lambda url: url != before)  # noqa: B023
        expect(shown).not_to_have_text(whole)

    zoom()
    page.go_back()
    expect(shown).to_have_text(whole)
    zoom()
    tab(frame, "Modules").click()
    frame.get_by_label("Filter by step").select_option("3")
    tab(frame, "Timeline").click()
    expect(shown).to_have_text(whole)


def test_one_back_undoes_a_run_of_arrow_keys(page, served):
    frame = open_tab(page, served, capture=STACK)
    row(frame, "Net").click()
    for _ in range(6):
        page.keyboard.press("ArrowDown")
    expect(panel(frame).get_by_role("heading")).not_to_have_text("Net")

    page.go_back()

    expect(panel(frame).get_by_role("heading")).to_have_text("Net")


def test_a_selection_that_another_capture_lacks_is_cleared(page, served):
    frame = open_tab(page, served, capture=STACK, module="Net/head")
    expect(panel(frame)).to_contain_text("Net/head")
    frame.get_by_label("Capture").select_option("tied/first")
    expect(panel(frame).get_by_role("heading")).to_contain_text("Tied")


def test_a_program_that_the_baseline_lacks_is_blamed_on_the_baseline(page, served):
    frame = open_tab(
        page, served, capture=SERVING, view="compare", baseline=STACK, program="jit_decode"
    )

    expect(frame.get_by_role("alert")).to_contain_text(f"In the baseline, {STACK}")
    page.problems.clear()  # The browser logs the refusal.


def test_the_timeline_says_how_to_see_what_python_did(page, served):
    frame = open_tab(page, served, capture="tied/first", view="timeline")

    expect(frame.locator(".hint")).to_contain_text("TraceAnnotation")


def test_the_graph_finds_exact_names_and_stacks_and_follows_back(page, served):
    frame = open_tab(page, served, capture="tied/first", view="graph")
    for text, path in (("blocks.1", "Tied/blocks.1"), ("stack.17", "Tied/stack")):
        frame.get_by_label("Search modules").fill(text)
        frame.get_by_label("Search modules").press("Enter")
        expect(frame.locator(".module.chosen")).to_have_attribute("data-path", path)

    page.go_back()

    expect(frame.locator('.module.chosen[data-path="Tied/blocks.1"]')).to_be_in_viewport()


def test_the_graph_of_tied_embeddings_starts_at_them_and_crosses_no_box(page, served):
    frame = open_tab(page, served, capture="tied/first", view="graph")
    button(frame, "Show all").click()

    embed, first, last = (
        frame.locator(f'.module[data-path="Tied/{name}"]').bounding_box()["y"]
        for name in ("embed", "blocks.11", "stack")
    )

    assert embed < first < last
    assert frame.evaluate(THROUGH_BOXES) == 0


def test_the_graph_of_an_unjitted_model_points_to_inspect(page, served):
    frame = open_tab(page, served, capture="eager/first", view="graph")

    expect(frame.get_by_role("tabpanel", name="Graph")).to_contain_text("nnxprof.inspect")


def test_a_gpu_capture_in_a_low_window_shows_ops_and_a_clear_label(page, served):
    page.set_viewport_size({"width": 1280, "height": 640})
    frame = open_tab(page, served, capture="h200/first", module="Transformer/head")

    expect(frame.get_by_role("table", name="Ops").locator("tr").nth(1)).to_be_in_viewport(ratio=1)
    button(frame, "Roofline").click()
    label = frame.locator("text.label").bounding_box()
    for circle in (each.bounding_box() for each in frame.locator("svg circle").all()):
        gaps = (
            max(label[at] - circle[at] - circle[size], circle[at] - label[at] - label[size])
            for at, size in (("x", "width"), ("y", "height"))
        )
        assert max(gaps) > -2


def test_the_ops_view_ranks_finds_and_opens_an_op(page, served):
    frame = open_tab(page, served, capture="h200/first", view="ops")
    expect(frame.locator(".what").first).to_contain_text("softmax, backward")

    frame.get_by_label("Search ops").fill("matmul head")
    expect(frame.locator(".what").first).to_contain_text("[1024,8192]")
    frame.locator(".what button").first.click()

    expect(frame.locator(".ir")).to_contain_text("custom-call")


def test_the_demo_logs_open_on_a_real_recording():
    assert "H200" in str(nnxprof.load(ROOT / "demo_logs")).splitlines()[0]
    assert not nnxprof.load(ROOT / "demo_logs").predicted


def test_marked_steps_are_numbered_and_our_own_frames_are_left_out(tmp_path):
    layer, step = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.jit(lambda model, x: model(x))
    profile = record(tmp_path, lambda: step(layer, jnp.ones(4)), python=True)

    timeline = json.loads(answer("timeline", profile._capture, {}))

    texts = {label["text"] for label in timeline["labels"]}
    assert texts >= {"step 1", "step 2", "step 3", "time sleep"}
    assert "step" not in texts
    assert [x for x in texts if re.match(r"(hooks|session)\.py", x)] == []
    assert timeline["hint"] is None
