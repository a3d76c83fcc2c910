"""Captures and page helpers that the dashboard's tests share."""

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
