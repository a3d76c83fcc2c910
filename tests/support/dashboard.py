"""Captures and page helpers that the dashboard's tests share."""

from playwright.sync_api import expect

from nnxprof.processing.format.record import ModuleRecord, Record, encode
from support.traces import op, tpu_trace

# The folder that `traces.save` writes to.
SAVED = "2026_01_02_03_04_05"
AWKWARD_RUN = "<img src=x onerror=alert(1)> & \"é' #?"
AWKWARD_NAMES = ("<script>alert(1)</script>", "<!--<script>", "\"'><b>", "=SUM(A1)", "[red]")


def stack_trace(slow_ms=2, steps=6, devices=2):
    """In each step four layers take 2 ms in `up`, 1 ms in `down` and 1 ms for `up`'s gradient.

    `layers.2/up` takes `slow_ms`, the head takes 3 ms, and then the device is idle for 1 ms.
    """
    work = []
    for layer in range(4):
        scope = f"[Net]/layers.{layer}[Layer]"
        work += [
            (f"{scope}/up[Linear]", slow_ms if layer == 2 else 2),
            (f"{scope}/down[Linear]", 1),
        ]
    work.append(("[Net]/head[Linear]", 3))
    work += [(f"transpose(jvp([Net]))/layers.{layer}[Layer]/up[Linear]", 1) for layer in range(4)]
    ops = []
    for device in range(devices):
        at = 0
        for step in range(steps):
            for number, (scope, ms) in enumerate(work):
                reads = (f"add.{number - 1}",) if number else ()
                ops.append(op(f"add.{number}", scope, at, ms, reads=reads, device=device, run=step))
                at += ms
            at += 1
    layer = ModuleRecord("Layer", inputs=("f32[1000]",))
    return tpu_trace(*ops) + encode(Record({f"Net/layers.{n}": layer for n in range(4)}))


def row(frame, name):
    """A row of the tree, by its module's path."""
    return frame.get_by_role("row", name=name, exact=True)


def names(frame):
    """The names in the tree, from the top."""
    return frame.locator(".tree .name > .twisty + span")


def tab(frame, name):
    return frame.get_by_role("tab", name=name, exact=True)


def button(frame, name):
    return frame.get_by_role("button", name=name, exact=True)


def panel(frame):
    return frame.get_by_label("Selected module")


# The edges that have a point well inside a closed module or another node.
THROUGH_BOXES = """() => {
  const boxes = [...document.querySelectorAll(".graph g:not(.open) > rect:first-child")];
  const inside = ({ x, y }, b) =>
    x > b.left + 3 && x < b.right - 3 && y > b.top + 3 && y < b.bottom - 3;
  return [...document.querySelectorAll(".edge path")].filter((path) =>
    Array.from({ length: 100 }, (_, i) => path.getPointAtLength((path.getTotalLength() * i) / 99))
      .map((point) => point.matrixTransform(path.getScreenCTM()))
      .some((point) => boxes.some((box) => inside(point, box.getBoundingClientRect()))),
  ).length;
}"""

# What sticks out of the window, and neighbours in a bar that lie on each other.
_MISPLACED = """() => {
  const found = [];
  if (document.documentElement.scrollWidth > innerWidth) found.push("the page");
  for (const table of document.querySelectorAll(".tree")) {
    if (table.scrollWidth > table.clientWidth + 1) found.push(table.ariaLabel);
  }
  for (const bar of document.querySelectorAll(".toolbar, nav, .summary, .filters, .title, main")) {
    const boxes = [...bar.children]
      .map((x) => [x, x.getBoundingClientRect()])
      .filter(([, b]) => b.width);
    for (const [i, [one, a]] of boxes.entries()) {
      if (a.right > bar.getBoundingClientRect().right + 1) found.push(one.outerHTML.slice(0, 80));
      for (const [, b] of boxes.slice(i + 1)) {
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (across > 1 && down > 1) found.push(one.outerHTML.slice(0, 80));
      }
    }
  }
  return found;
}"""


def misplaced(page):
    """A view is laid out again in the frames after its size changes, so this gives it some."""
    return page.evaluate(f"""async () => {{
      const find = {_MISPLACED};
      for (let n = 0; n < 60 && find().length; n++) await new Promise(requestAnimationFrame);
      return find();
    }}""")


def visit_every_view(page, profile, folder):
    """In a narrow window, each view shows the root module, with no error and nothing misplaced."""
    (folder / "report.html").write_text(profile.to_html())
    root = next(iter(profile.modules))
    page.set_viewport_size({"width": 900, "height": 800})
    page.goto((folder / "report.html").as_uri())
    shows = {
        "Modules": row(page, root),
        "Timeline": page.locator(".stage canvas"),
        "Graph": page.locator(f'.module[data-path="{root}"]'),
        "Memory": row(page, root),
        "Sharding": row(page, root) if profile.collectives else page.get_by_text("no collective"),
    }
    for name, content in shows.items():
        tab(page, name).click()
        expect(page.get_by_role("tabpanel", name=name)).to_be_visible()
        expect(content).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert misplaced(page) == [], name
        if panel(page).count():
            button(page, "Widen").click()
            assert misplaced(page) == [], f"{name}, wide"
            page.screenshot(path=folder / f"{name}-wide.png")
            button(page, "Narrow").click()
        page.screenshot(path=folder / f"{name}.png")
