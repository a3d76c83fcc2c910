"""Ten times the size, for the work that could grow faster than its input. And the HTML file.

Names on the command line choose among them.
"""

import contextlib
import gc
import io
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from harness import print_ratio, side_by_side

import nnxprof
from nnxprof.processing.loading.discovery import find_captures

X = np.ones((2, 4), np.float32)
Work = Callable[[], object]


class Layer(nnx.Module):
    def __init__(self, uses=()):
        self.kernel, self.uses = nnx.Param(np.eye(4, dtype=np.float32)), nnx.List(uses)

    def __call__(self, x):
        return x @ self.kernel.get_value()


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def stack(size: int) -> nnx.Module:
    return nnx.Sequential(*(Layer() for _ in range(size)))


def named(work: Work) -> Work:
    """Names stay on around all the turns, so that turning them on is not timed."""
    nnxprof.enable()
    return work


def layers_that_hold_earlier_layers(size: int) -> Work:
    layers = []
    for _ in range(size):
        layers.append(Layer(layers[-2:]))
    model = nnx.Sequential(*layers)
    return named(lambda: model(X))


def eager_calls_of_children(size: int) -> Work:
    model = stack(size)

    def work():
        nnxprof.enable()  # Or the model's index would be left from the last turn.
        through(model.layers, X)

    return work


def tracing_a_list_of_layers(size: int) -> Work:
    layers = [Layer() for _ in range(size)]

    def work():
        nnxprof.enable()
        jax.jit(lambda layers, x: through(layers, x)).trace(layers, X)

    return work


def dump(size: int) -> Work:
    info, folder = nnxprof.inspect(stack(size), X), tempfile.TemporaryDirectory()
    return lambda: info.dump(folder.name, "jaxpr")


def inspect_memory(size: int) -> Work:
    """Without XLA's compilation, whose growth is not ours."""
    infos = [nnxprof.inspect(stack(size), X) for _ in range(REPEATS)]
    for info in infos:
        info.ir(level="hlo")
    return lambda: infos.pop().memory()


def linked_runs(size: int) -> Work:
    folder = tempfile.TemporaryDirectory()
    (logs := Path(folder.name, "logs")).mkdir()
    for number in range(size):
        (capture := Path(folder.name, str(number), "plugins/profile/a")).mkdir(parents=True)
        (capture / "host.xplane.pb").touch()
        os.symlink(Path(folder.name, str(number)), logs / str(number))
    return lambda: find_captures(Path(folder.name, "logs"))


def html_file() -> None:
    model = nnx.Sequential(*(stack(29) for _ in range(100)))
    step = jax.jit(jax.grad(lambda model, x: model(x).sum()))
    with (
        tempfile.TemporaryDirectory() as logdir,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        with nnxprof.trace(logdir, skip=1, module_rows=False) as recording:
            for _ in range(4):
                step(model, X)
                recording.step()
        page, text = side_by_side(
            lambda: nnxprof.load(logdir, cache=False).to_html(),
            lambda: str(nnxprof.load(logdir, cache=False)),
            repeats=3,
        )
    print_ratio("the HTML file at 3,000 modules / the text report", page, text, "s", 5)


REPEATS = 5
SIZES = {
    layers_that_hold_earlier_layers: 50,
    eager_calls_of_children: 50,
    tracing_a_list_of_layers: 50,
    dump: 100,
    inspect_memory: 100,
    linked_runs: 200,
}

if __name__ == "__main__":
    for make, size in SIZES.items():
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            large, small = side_by_side(
                make(10 * size), make(size), repeats=REPEATS, before=gc.collect
            )
            title = f"{make.__name__.replace('_', ' ')}: {10 * size:,} / {size}"
            print_ratio(title, large, small, "s", 12)
            nnxprof.disable()
    if "html_file" in sys.argv[1:] or not sys.argv[1:]:
        html_file()
