"""The dashboard shows what was chosen, and all of it is in reach, in the light and in the dark."""

import re
import shutil
import time
from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from playwright.sync_api import expect

import nnxprof
from nnxprof._api.planning import Candidate, Search
from support.browser import open_tab, tensorboard
from support.dashboard import THROUGH_BOXES, button, panel, row, stack_trace, tab
from support.dashboard_fixtures import record
from support.folders import ROOT
from support.plans import save_corpus_plan

pytestmark = pytest.mark.long

FIXTURES = ROOT / "tests/fixtures"

# What the timeline says of each span under a vertical line, and where on the canvas that is.
TIPS = """(canvas, share) => {
  const box = canvas.getBoundingClientRect(), found = {};
  const x = box.width * share;
  for (let y = 0; y < box.height; y += 6) {
    const place = { clientX: box.left + x, clientY: box.top + y, bubbles: true };
    canvas.dispatchEvent(new PointerEvent("pointermove", place));
    found[canvas.dataset.tip] ??= { x, y: y + 2 };
  }
  return found;
}"""
COLOURS = """() => [...document.querySelectorAll("[class*=fill-]")].map((x) => [
  getComputedStyle(x).getPropertyValue("--fill"),
  x.getAttribute("class").match(/fill-(\\w+)/)[1],
])"""
OUTSIDE_THEIR_MODULE = """() => [...document.querySelectorAll(".module.open")].flatMap((module) => {
  const room = module.querySelector("rect").getBoundingClientRect();
  return [...module.nextSibling.querySelectorAll(".edge path")]
    .map((path) => path.getBoundingClientRect())
    .filter(({ left, right }) => left < room.left || right > room.right);
}).length"""


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(16, 32, rngs=rngs)
        self.down = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return nnx.relu(x + self.down(nnx.relu(self.up(x))))


class LM(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(32, 16, rngs=nnx.Rngs(0))
        self.positions = nnx.Embed(8, 16, rngs=nnx.Rngs(0))
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        x = self.positions(jnp.arange(8)) + self.embed(tokens)
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.embed.attend(x)


@nnx.jit
def train(model, tokens, targets):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), targets).mean()

    return nnx.value_and_grad(loss)(model)


@nnx.jit
def evaluate(model, tokens):
    return model(tokens).sum()


def record_training(folder):
    """Steps 500 to 507, of which 502 and 503 evaluate. Each ends in a wait."""
    model, tokens = LM(), jnp.zeros((2048, 8), int)
    calls = (lambda: train(model, tokens, tokens), lambda: evaluate(model, tokens))
    with nnxprof.scopes():
        jax.block_until_ready([call() for call in calls])
    options = jax.profiler.ProfileOptions()
    options.session_id, options.python_tracer_level = "first", 0
    with nnxprof.trace(folder, profiler_options=options) as recording:
        for number in range(500, 508):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                jax.block_until_ready(calls[number in (502, 503)]())
                time.sleep(0.02 * (number == 507))
            recording.step()


class Head(nnx.Module):
    def __init__(self, turns):
        self.turns = turns

    def __call__(self, x):
        """Its loop takes time and no memory."""
        start = jax.lax.stop_gradient(x)
        return x + jax.lax.fori_loop(0, self.turns, lambda _, y: jnp.sin(y), start)


class Net(nnx.Module):
    def __init__(self, remat, head_turns):
        self.block, self.head, self.remat = Block(nnx.Rngs(0)), Head(head_turns), remat

    def __call__(self, x):
        def body(x, _):
            return jnp.sin(self.block(x)), None

        body = jax.checkpoint(body) if self.remat else body
        return self.head(jax.lax.scan(body, x, length=8)[0]).sum()


def record_remat(folder, **settings):
    step = nnx.jit(nnx.value_and_grad(lambda model, x: model(x)))
    record(folder, step, Net(**settings), jnp.ones((512, 16)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    record_training(root / "lm")
    (root / "stack/first").mkdir(parents=True)
    (root / "stack/first/host.xplane.pb").write_bytes(stack_trace())
    record_remat(root / "plain", remat=False, head_turns=1)
    record_remat(root / "remat", remat=True, head_turns=2000)
    for name in ("sharded", "h200", "plan"):
        (folder,) = (ROOT / "demo_logs" / name / "plugins/profile").iterdir()
        shutil.copytree(folder, root / name / "plugins/profile/first")
    for name in ("before", "best"):
        (file,) = (FIXTURES / "tuned" / name).rglob("*.xplane.pb*")
        shutil.copytree(file.parent, root / name / "plugins/profile/first")
    (root / "decode/first").mkdir(parents=True)
    shutil.copy(FIXTURES / "h200/decode.warm.xplane.pb.gz", root / "decode/first")
    save_corpus_plan("h100-triton.transformer", root / "small", tokens=1000)
    save_corpus_plan("h100-cublas.transformer", root / "large", tokens=4000)
    save_corpus_plan("h100-cublas.transformer", root / "huge", tokens=8000, usable_bytes=1000)
    plans = {2: "small", 8: "large", 16: "huge"}
    candidates = [Candidate({"batch": n}, nnxprof.load(root / x), None) for n, x in plans.items()]
    Search(candidates, 0).save(root / "search")  # Last, so that the tab opens on it.
    return root


@pytest.fixture(scope="module")
def served(browser, root):
    with tensorboard("--logdir", root) as address:
        yield address


@pytest.fixture(params=["light", "dark"])
def page(page, request):
    page.emulate_media(color_scheme=request.param)
    page.set_viewport_size({"width": 1280, "height": 720})
    yield page
    (frame,) = (each for each in page.frames if each.locator("body > .app").count())
    assert frame.locator("html.dark").count() == (request.param == "dark")


def tips(frame, share=0.6):
    expect(frame.locator(".stage[aria-busy=false]")).to_be_visible()
    expect(frame.locator(".refreshing")).to_have_count(0)
    return frame.locator(".stage canvas").evaluate(TIPS, share)


def steps_in(tips):
    return {tip.partition("\n")[0] for tip in tips if tip.startswith("step")}


def test_the_timeline_shows_the_chosen_step_and_a_spans_own_program(page, served):
    frame = open_tab(page, served, capture="lm/first", view="timeline", program="jit_train")
    steps, programs = (frame.get_by_label(f"Filter by {x}") for x in ("step", "program"))

    steps.select_option(label="Step 504")
    expect(frame.locator(".summary")).to_contain_text("1 step")
    assert steps_in(tips(frame)) == {"step 504"}

    button(frame, "Show all").click()
    canvas = frame.locator(".stage canvas")
    spans = (x for n in range(300, 1000, 3) for x in canvas.evaluate(TIPS, n / 1000).items())
    canvas.click(position=next(at for tip, at in spans if "jit_evaluate" in tip and "LM" in tip))

    expect(programs).to_have_value("jit_evaluate")
    expect(steps).to_have_value("")
    expect(panel(frame).locator(".phases")).not_to_contain_text("backward")


def test_the_bars_idle_part_leads_to_an_idle_track_that_lasts_to_the_steps_end(page, served):
    frame = open_tab(page, served, capture="h200/first", step="2")

    frame.locator(".step-parts .bar .fill-idle").click()

    expect(tab(frame, "Timeline")).to_have_attribute("aria-selected", "true")
    frame.get_by_label("Capture").select_option("lm/first")
    frame.get_by_label("Filter by program").select_option("jit_train")
    frame.get_by_label("Filter by step").select_option(label="Step 507")
    expect(frame.locator(".summary")).to_contain_text("1 step")
    found = tips(frame, 0.95)
    assert steps_in(found) == {"step 507"}
    assert any(tip.startswith("idle") for tip in found)


def test_compare_leads_with_a_slow_head_beside_remat(page, served):
    frame = open_tab(page, served, capture="remat/first", baseline="plain/first", view="compare")

    expect(frame.locator(".verdict h2")).to_have_text(re.compile("^Net/head is .*. Remat saves "))
    expect(frame.get_by_role("row", selected=True)).to_contain_text(re.compile("head.*culprit"))


def test_plans_of_different_batches_are_compared_in_one_measure(page, served, root):
    frame = open_tab(page, served, capture="large/first", baseline="small/first", view="compare")
    before, after = (nnxprof.load(root / x).step.wall_ms for x in ("small", "large"))

    fact = frame.locator(".verdict dl > div")
    expect(fact).to_contain_text("1.00k tokens take")

    assert f"{before / (after / 4):.1f}× faster" in fact.inner_text()
    cells = frame.locator(".tree [role=rowgroup] [role=row]").first.locator("> *")
    old, new, change = (float(x.replace("−", "-")) for x in cells.all_inner_texts()[1:4])
    assert (new, change) == pytest.approx((old / 4, -0.75 * old), rel=0.3)
    assert frame.locator(".diverging > :first-child i").count()
    assert not frame.locator(".tree [role=row]:has(.faster) .diverging > :last-child i").count()


def test_a_saved_search_opens_on_its_ranking_and_its_best(page, served):
    frame = open_tab(page, served)
    table = frame.get_by_role("table", name="Candidates")

    expect(table.get_by_role("button")).to_have_text(["batch=8", "batch=2", "batch=16"])
    expect(table.locator("[aria-selected=true]")).to_contain_text(re.compile("batch=8 best.*fits"))
    expect(table.locator("th")).to_contain_text(["tokens/s"])
    expect(table.locator("tr").last).to_contain_text("does not fit")

    button(frame, "batch=16").click()
    expect(frame.locator(".summary")).to_contain_text("Does not fit")


@pytest.mark.parametrize("capture", ["h200/first", "plan/first", "best/first"])
def test_notes_that_are_cut_say_so_and_open_whole(page, served, capture):
    frame = open_tab(page, served, capture=capture)
    notes = frame.get_by_label("Warnings and findings")

    frame.get_by_role("button", name="Show all").click()
    for summary in notes.locator("summary").all():
        summary.click()

    assert notes.evaluate("(x) => x.scrollHeight <= x.clientHeight")
    for last in (notes.locator("li").last, frame.locator(".tree [role=rowgroup] > *").first):
        last.scroll_into_view_if_needed()
        expect(last).to_be_in_viewport(ratio=0.9)


def test_two_plans_changes_are_in_reach(page, served):
    frame = open_tab(page, served, capture="best/first", baseline="before/first", view="compare")
    table = frame.get_by_label("Changes by module")

    table.scroll_into_view_if_needed()

    expect(table).to_be_in_viewport(ratio=0.95)
    assert table.bounding_box()["height"] >= 130


def test_decoding_has_a_fraction_of_a_flop_for_each_byte(page, served):
    frame = open_tab(page, served, capture="decode/first", module="Transformer/blocks.0/attn/out")

    expect(panel(frame).locator("dl > div", has_text="FLOP/byte")).to_have_text(
        re.compile(r"0\.250")
    )


def test_a_colour_has_one_meaning_in_each_view(page, served):
    frame = open_tab(page, served, capture="plan/first")
    shows = {"Ops": ".what", "Memory": ".buffers", "Sharding": ".weights", "Modules": ".tree"}
    for name, content in shows.items():
        tab(frame, name).first.click()
        expect(frame.locator(content).first).to_be_visible()

        meanings = defaultdict(set)
        for colour, meaning in frame.evaluate(COLOURS):
            meanings[colour].add(meaning.replace("exposed", "communication"))

        assert len(meanings) > 6
        assert [each for each in meanings.values() if len(each) > 1] == [], name


def test_ops_follow_a_findings_link_and_a_search_with_a_star(page, served):
    frame = open_tab(page, served, capture="h200/first", view="ops")
    owners = frame.locator(".ranking .owners")
    expect(owners.filter(has_text="head").first).to_be_attached()

    frame.get_by_role("button", name="Show all").click()
    button(frame, "Select it").click()

    expect(frame.get_by_role("tabpanel", name="Ops")).to_contain_text("Ops of Transformer/blocks.")
    expect(owners.filter(has_text="head")).to_have_count(0)
    expect(frame.locator(".what").first).to_contain_text("softmax")
    button(frame, "All modules").click()
    frame.get_by_label("Search ops").fill("blocks.*/attn")
    for layer in (0, 1):
        expect(owners.filter(has_text=f"blocks.{layer}/attn").first).to_be_attached()
    expect(owners.filter(has_text="head")).to_have_count(0)


def test_the_graph_names_its_program_and_keeps_the_models_order(page, served):
    frame = open_tab(page, served, capture="lm/first", view="graph", programs="chosen")
    expect(frame.locator(".hint")).to_contain_text("jit_train. The times are those of all programs")

    button(frame, "Expand LM/blocks").dispatch_event("click")
    button(frame, "Show all").last.click()

    boxes = {
        x.get_attribute("data-path"): x.locator("rect").bounding_box()
        for x in frame.locator(".module").all()
    }
    assert set(boxes) == {
        *("LM", "LM/embed", "LM/positions"),
        *("LM/blocks", "LM/blocks/up", "LM/blocks/down"),
    }
    assert boxes["LM/embed"]["y"] < boxes["LM/blocks"]["y"]
    expect(frame.locator(".graph .ops")).to_contain_text(["relu", "add, relu"])
    assert frame.evaluate(THROUGH_BOXES) == frame.evaluate(OUTSIDE_THEIR_MODULE) == 0


def test_a_file_follows_the_step_in_sharding_and_opens_every_op(page, served, root, tmp_path):
    frame = open_tab(page, served, capture="sharded/first", view="sharding", step="4")
    expect(frame.locator(".peak")).to_contain_text("exposed")
    in_the_tab = frame.locator(".peak").inner_text()
    (file := tmp_path / "report.html").write_text(nnxprof.load(root / "sharded").to_html())
    page.goto(file.as_uri())
    tab(page, "Sharding").click()
    expect(page.locator(".peak")).not_to_have_text(in_the_tab, use_inner_text=True)

    page.get_by_label("Filter by step").select_option("4")

    expect(page.locator(".peak")).to_have_text(in_the_tab, use_inner_text=True)
    tab(page, "Ops").click()
    expect(page.locator(".what button").nth(40)).to_be_attached()
    page.locator(".what button").last.click()
    expect(page.get_by_label("Selected op").locator(".ir")).to_be_visible()


def test_a_file_shows_the_step_that_is_picked_under_a_program(page, root, tmp_path):
    (file := tmp_path / "report.html").write_text(nnxprof.load(root / "lm").to_html())
    page.goto(file.as_uri())
    steps = page.get_by_label("Filter by step")
    page.get_by_label("Filter by program").select_option("jit_evaluate")
    expect(page.locator(".summary")).to_contain_text("2 steps")
    expect(page.locator(".steps [data-tip]").last).to_have_attribute("data-tip", re.compile("507"))

    steps.select_option(label="Step 503")

    expect(page.locator(".summary")).to_contain_text("1 step")
    expect(steps.locator(":checked")).to_have_text("Step 503")


def test_a_link_to_equal_layers_selects_them_all(page, served):
    frame = open_tab(page, served, capture="stack/first", search="head")

    frame.locator(".step-parts").get_by_role("button", name="layers.*/up").click()

    expect(panel(frame).get_by_role("heading")).to_have_text("Net/layers.*/up ×4")
    expect(frame.get_by_role("row", selected=True)).to_contain_text("×4")


def test_a_selection_that_is_gone_clears(page, served):
    frame = open_tab(page, served, capture="sharded/first", view="ops")
    frame.locator(".ranking tr:has(.fill-forward) button").first.click()
    expect(frame.get_by_label("Selected op").locator(".ir")).to_be_visible()
    frame.get_by_label("Filter by phase").select_option("backward")
    expect(frame.get_by_label("Selected op")).to_be_hidden()

    tab(frame, "Modules").click()
    row(frame, "Model").click()
    tab(frame, "Memory").click()
    expect(frame.get_by_text("Memory ignores the phase")).to_be_visible()
    frame.get_by_label("Capture").select_option("h200/first")

    expect(frame.get_by_label("Largest buffers").locator("tr").first).to_be_visible()
    assert "module=" not in page.url
