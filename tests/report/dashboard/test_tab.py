"""The tab in a real browser, against a real TensorBoard."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

import nnxprof
from support import h200
from support.browser import link, open_tab, tensorboard
from support.dashboard import (
    AWKWARD_RUN,
    SAVED,
    button,
    names,
    panel,
    row,
    stack_trace,
    tab,
)
from support.folders import ROOT
from support.traces import save

GPT = "deep/gpt/first"
UNEVEN = f"uneven/{SAVED}"

# XProf's viewer draws on a canvas, so this asks its model for each chain of nested spans.
NESTED_SPANS = """() => {
  const model = document.querySelector("tr-ui-timeline-view")?.model;
  const chain = (span) => (span.parentSlice ? `${chain(span.parentSlice)} > ` : "") + span.title;
  const chains = model?.getAllThreads().flatMap((thread) => thread.sliceGroup.slices.map(chain));
  return chains?.length && [...new Set(chains)];
}"""
LEFT_EDGE = """(ms) => {
  const view = document.querySelector("tr-ui-timeline-view")?.trackView;
  return view && Math.abs(view.viewport.currentDisplayTransform.xViewToWorld(0) - ms) < 0.01;
}"""


def follow(page, frame, name):
    with page.context.expect_page() as opened:
        frame.get_by_role("link", name=name, exact=True).click()
    return opened.value


def title(frame):
    return panel(frame).get_by_role("heading")


def test_from_the_tree_to_the_module_rows_in_the_standard_trace_viewer(page, address):
    frame = open_tab(page, address, capture=GPT, module="GPT")
    row(frame, "GPT").click()
    page.keyboard.press("*")
    row(frame, "GPT/blocks.1").locator(".twisty").click()
    expect(row(frame, "GPT/blocks.1/attn")).to_have_count(0)
    row(frame, "GPT/blocks.1").locator(".twisty").click()
    row(frame, "GPT/blocks.1/attn").click()

    expect(panel(frame)).to_contain_text(re.compile(r"MultiHeadAttention · models\.py:\d+"))
    expect(panel(frame)).to_contain_text("f32[4,16,32] → f32[4,16,32]")
    expect(frame.get_by_role("table", name="Ops")).to_contain_text("backward")
    tab(frame, "IR").click()
    expect(frame.locator(".ir .opcode", has_text="dot").first).to_be_visible()

    viewer = follow(page, frame, "Trace viewer ↗")
    inner = viewer.wait_for_event("framenavigated", lambda it: "trace_viewer_index" in it.url)
    assert "GPT > blocks.1 > attn" in inner.wait_for_function(NESTED_SPANS).json_value()


def test_the_first_screen_says_what_is_slow_and_the_tree_can_be_rearranged(page, address):
    frame = open_tab(page, address, capture=UNEVEN)

    expect(title(frame)).to_have_text("Net/layers.*/up ×4")
    expect(panel(frame)).to_contain_text("the slowest, Net/layers.2/up")
    expect(names(frame)).to_have_text(["Net", "layers", "up", "down", "head"])
    expect(frame.get_by_role("row", selected=True)).to_contain_text("layers.2 3.7×")
    expect(frame.locator(".summary")).to_contain_text("2 × TPU · 6 steps")
    frame.get_by_role("listitem").filter(has_text="Net/layers.2").get_by_role("button").click()
    expect(title(frame)).to_have_text("Net/layers.2")

    button(frame, "Self ms").click()
    expect(names(frame)).to_have_text(["Net", "head", "layers", "up", "down"])
    for heading in frame.get_by_role("columnheader").get_by_role("button").all():
        heading.hover()
        expect(frame.get_by_role("tooltip")).to_have_text(heading.get_attribute("data-tip"))

    frame.get_by_label("Search modules").fill("layers.3 down")
    expect(names(frame)).to_have_text(["Net", "layers.3", "down"])
    frame.get_by_label("Search modules").fill("nothing")
    expect(frame.get_by_text("No module matches.")).to_be_visible()
    frame.get_by_label("Search modules").fill("")

    button(frame, "By class").click()
    row(frame, "/class/Linear").click()
    expect(title(frame)).to_have_text("Linear ×9")
    tab(frame, "Members").click()
    button(frame, "Net/head").click()
    expect(row(frame, "Net/head")).to_have_attribute("aria-selected", "true")


def test_the_keyboard_the_charts_and_the_filters_share_one_place_in_the_url(page, address):
    frame = open_tab(page, address, capture=UNEVEN)
    frame.get_by_label("Fold repeats").uncheck()
    frame.get_by_role("treegrid").focus()
    for key, path in [
        ("Home", "Net"),
        ("ArrowRight", "Net/layers.2"),
        ("ArrowLeft", "Net/layers.2"),
        ("ArrowDown", "Net/layers.0"),
        ("End", "Net/head"),
        ("ArrowLeft", "Net"),
    ]:
        page.keyboard.press(key)
        expect(frame.get_by_role("row", selected=True)).to_have_attribute("aria-label", path)

    frame.locator('.icicle [data-path="Net/layers.1"]').dblclick()
    expect(frame.locator(".icicle [data-path]")).to_have_count(3)
    button(frame, "Roofline").click()
    expect(frame.locator(".roof")).to_be_visible()
    frame.locator('circle[data-path="Net/head"]').click()
    expect(title(frame)).to_have_text("Net/head")

    frame.get_by_label("Filter by phase").select_option("backward")
    expect(row(frame, "Net").locator("b")).to_have_text("4.000")
    place = {"capture": UNEVEN, "phase": "backward"}  # The head has no such op, and is let go.
    expect(page).to_have_url(
        link(address, **place, chart="Roofline", fold="off", zoom="Net/layers.1")
    )

    page.evaluate("hash => location.hash = hash", link("", capture=UNEVEN, module="Net/layers.3"))
    expect(title(frame)).to_have_text("Net/layers.3")
    expect(row(frame, "Net").locator("b")).to_have_text("27.00")


def test_the_url_comes_back_after_a_visit_to_the_profile_tab(browser, address):
    # Not the watched page: XProf asks for scripts elsewhere, and logs their absence.
    with browser.new_page() as page:
        expect(title(open_tab(page, address, capture=UNEVEN, module="Net"))).to_have_text("Net")
        page.get_by_text("profile", exact=True).first.click()
        expect(page).to_have_url(re.compile(r"\?run=[^#]*$"))
        page.get_by_text("Modules", exact=True).first.click()

        expect(page).to_have_url(re.compile(r"p\.nnxprof\.module=Net$"))


def test_the_timeline_zooms_pans_selects_and_links_to_the_same_range(page, address):
    frame = open_tab(page, address, capture=UNEVEN, view="timeline")
    canvas, shown = frame.locator("canvas"), frame.get_by_label("Time shown")
    expect(shown).to_have_text("30.8 ms")
    in_the_slow_layer = {"x": 440, "y": 140}
    canvas.hover(position=in_the_slow_layer)
    expect(frame.get_by_role("tooltip")).to_have_text("Net/layers.2, forward\njit_step\n11.0 ms")
    canvas.dblclick(position=in_the_slow_layer)
    expect(title(frame)).to_have_text("Net/layers.2")
    expect(shown).to_have_text("12.1 ms")

    def start_ms():
        href = frame.get_by_role("link", name="This range").get_attribute("href")
        return float(parse_qs(urlsplit(href).query)["view_start"][0])

    before = start_ms()
    canvas.drag_to(
        canvas, source_position={"x": 600, "y": 400}, target_position={"x": 300, "y": 400}
    )
    assert start_ms() > before
    with page.expect_response(re.compile("name=timeline.*start_ms")):
        page.mouse.wheel(0, -500)
    expect(shown).to_have_text("4.45 ms")

    frame.get_by_label("Capture", exact=True).select_option(GPT)
    expect(frame.locator(".summary")).to_contain_text("CPU")
    follow(page, frame, "This range in the trace viewer ↗").wait_for_function(
        LEFT_EDGE, arg=start_ms()
    )


def test_the_graph_and_the_memory_view_follow_the_selection_in_the_dark(page, address):
    page.emulate_media(color_scheme="dark")
    frame = open_tab(page, address, capture=GPT, view="graph")
    expect(frame.locator("html")).to_have_class("dark")
    expect(frame.locator(".edge", has_text="f32[4,16,32]").first).to_be_visible()
    inner = frame.locator('.graph [data-path="GPT/blocks.0/mlp"]')
    button(frame, "Expand GPT/blocks.0").click()
    expect(inner).to_have_count(1)
    button(frame, "Collapse GPT/blocks.0").click()
    expect(inner).to_have_count(0)

    frame.get_by_label("Search modules").fill("blocks.1 up")
    page.keyboard.press("Enter")
    found = frame.locator('.graph [data-path="GPT/blocks.1/mlp/up"]')
    expect(found).to_be_in_viewport()
    expect(title(frame)).to_have_text("GPT/blocks.1/mlp/up")
    width = found.bounding_box()["width"]
    frame.locator(".stage").press("+")
    assert found.bounding_box()["width"] == pytest.approx(1.5 * width, rel=0.02)

    tab(frame, "Memory").click()
    expect(frame.get_by_role("row", selected=True)).to_contain_text("16.5 KiB")
    expect(frame.get_by_label("Largest buffers")).to_contain_text("f32[32,128]")
    expect(frame.get_by_role("img", name="Live bytes")).to_contain_text("Peak in")


def test_compare_names_the_culprit_and_swaps(page, address):
    frame = open_tab(page, address, capture=UNEVEN, view="compare")
    frame.get_by_label("Before", exact=True).select_option(f"even/{SAVED}")

    expect(frame.locator(".verdict")).to_contain_text("Net/layers.2/up is 3.7× slower")
    expect(row(frame, "Net/layers.2/up").get_by_role("gridcell")).to_have_text(
        ["upculprit", "3.00", "11.00", "+8.00", "3.7× slower", "", "2.00k", "–", "–"]
    )
    frame.get_by_label("Only what changed").check()
    expect(names(frame)).to_have_text(["Net", "layers.2", "up"])
    button(frame, "Swap").click()
    expect(frame.locator(".verdict")).to_contain_text("3.7× faster")


def test_progress_and_errors_show_and_leave_the_other_captures_within_reach(page, address):
    def unfinished(route):
        route.fulfill(status=202, json={"done": 1, "total": 4})

    page.route(re.compile("name=overview"), unfinished)
    frame = open_tab(page, address, capture=f"broken/{SAVED}")
    expect(frame.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    page.unroute_all(behavior="wait")
    expect(frame.get_by_role("alert")).to_contain_text("xplane")

    frame.get_by_label("Capture", exact=True).select_option(UNEVEN)
    tab(frame, "Memory").click()
    expect(frame.get_by_role("alert")).to_contain_text("no buffer assignment")

    frame.get_by_label("Capture", exact=True).select_option(f"{AWKWARD_RUN}/first")
    tab(frame, "Modules").click()
    expect(frame.get_by_role("treegrid")).to_contain_text("<!--<script>")
    expect(frame.locator(".app").locator("img, script")).to_have_count(0)
    page.problems = [text for text in page.problems if "status of 400" not in text]


def test_an_empty_logdir_says_how_to_record_and_reloads_under_a_path_prefix(page, tmp_path):
    with tensorboard(f"--logdir_spec=named:{tmp_path}", "--path_prefix=/some/where") as address:
        frame = open_tab(page, address)
        expect(frame.locator(".welcome")).to_contain_text("with nnxprof.trace(")

        save(stack_trace(), tmp_path / "run")
        page.locator(".reload-button").click()
        expect(frame.get_by_label("Capture", exact=True)).to_have_value(f"named/run/{SAVED}")
        expect(row(frame, "Net")).to_contain_text("19.00")
        # XProf cannot open a capture under --logdir_spec.
        expect(frame.get_by_role("link")).to_have_count(0)
        tab(frame, "Compare").click()
        expect(frame.get_by_text("There is only one capture.")).to_be_visible()
        page.goto("about:blank")
    # TensorBoard itself asks for its fonts outside the prefix.
    page.problems = [text for text in page.problems if "/font-roboto/" not in text]


def test_a_plan_is_marked_as_predicted_and_its_figures_are_the_terminals(page, browser):
    plan = nnxprof.load(ROOT / "demo_logs/plan")
    (folder,) = (ROOT / "demo_logs/plan/plugins/profile").iterdir()
    with tensorboard("--logdir", ROOT / "demo_logs") as address:
        frame = open_tab(page, address, capture=f"plan/{folder.name}", module="LM/blocks/mlp")
        summary = frame.locator(".summary")

        expect(summary).to_contain_text(f"≈ {plan.wall_ms:.0f} ms")
        expect(summary).to_contain_text(f"At least{plan.floor_ms:.0f} ms")
        expect(summary).to_contain_text(
            f"Fits{plan.memory().total_bytes / 2**30:.1f} GiB of 59.3 GiB"
        )
        expect(panel(frame)).to_contain_text(
            f"Floor{plan.modules['LM/blocks/mlp'].floor_ms / 8:.0f} ms"
        )
        for view, shown in {"Timeline": "canvas", "Graph": "svg", "Memory": ".peak"}.items():
            tab(frame, view).click()
            expect(frame.locator(f".view {shown}").first).to_be_visible()
            expect(summary).to_contain_text("Predicted for 8 × H100")
        expect(frame.get_by_role("link", name="Trace viewer")).to_have_count(0)


def test_a_default_gpu_capture_has_its_modules_in_the_standard_trace_viewer(page, tmp_path):
    nnxprof.load(h200.file_of("transformer.warm")).save(tmp_path)
    with tensorboard("--logdir", tmp_path) as address:
        frame = open_tab(page, address)
        tab(frame, "Graph").click()
        expect(frame.get_by_text("Drawn from the optimised program")).to_be_visible()

        viewer = follow(page, frame, "Trace viewer ↗")
        inner = viewer.wait_for_event("framenavigated", lambda it: "trace_viewer_index" in it.url)
        chains = inner.wait_for_function(NESTED_SPANS).json_value()
        page.close()

    assert "Transformer > blocks.1 > mlp > up" in chains


def test_a_tuning_opens_on_its_best_plan_with_its_edits_and_compares_with_the_first(page):
    logdir = ROOT / "tests/fixtures/tuned"
    with tensorboard("--logdir", logdir) as address:
        frame = open_tab(page, address)
        notes, edit = (
            frame.locator(".notes"),
            frame.get_by_text("+ @nnx.jit(donate_argnums=(0, 1))"),
        )

        expect(notes.locator(".badge.change")).to_have_text(
            ["1. donate", "2. bfloat16", "3. fused-attention"]
        )
        expect(edit).to_be_hidden()
        notes.locator("summary").first.click()
        expect(edit).to_be_visible()
        tab(frame, "Compare").click()
        expect(frame.get_by_label("Before")).to_have_value(re.compile("^before/"))
        expect(frame.locator(".view")).to_contain_text("faster")
