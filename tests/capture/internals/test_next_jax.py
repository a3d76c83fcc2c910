"""Without any one private name, the step still runs, the trace is kept and a warning says so."""

import ast
import inspect
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import nnxprof
from nnxprof.capture.internals import (
    private_aot,
    private_compiling,
    private_dispatch,
    private_flax,
    private_jax,
    private_tracing,
)
from support.layers import Net, X, codes, gradient_step

NAMES = sorted(
    {
        (home.__name__.rpartition(".")[2], name)
        for home in (private_jax, private_tracing)
        for names, _ in home.FEATURES.needs.values()
        for name in names.split()
        if "/" not in name
    }
)
FLAX_NAMES = [
    (module, name)
    for module, (names, _) in private_flax.NEEDS.items()
    for name in names.split()
    if "/" not in name
]


class Without:
    """A module as nnxprof would see it in a later release. JAX itself still has the name."""

    def __init__(self, real, path):
        self._real, self._path = real, path

    def __getattr__(self, name):
        if [name] == self._path:
            raise AttributeError(name)
        value = getattr(self._real, name)
        return Without(value, self._path[1:]) if name == self._path[0] else value


def check_the_capture(tmp_path, lacking):
    model, step = Net(), gradient_step()
    expected, _ = step(model, X)

    with nnxprof.trace(tmp_path) as recording:
        result, _ = jax.block_until_ready(step(model, X))

    profile = recording.profile
    np.testing.assert_array_equal(result, expected)
    assert "unsupported-jax" in codes(profile)
    assert any(f"`{lacking}`" in notice.message for notice in profile.warnings)
    assert profile.modules["Net/layers.1/fc"].total_ms > 0


@pytest.mark.parametrize(("library", "name"), NAMES)
def test_a_private_name_of_jax_is_gone(tmp_path, monkeypatch, library, name):
    home = sys.modules[f"nnxprof.capture.internals.{library}"]
    module, *path = name.split(".")
    monkeypatch.setattr(home, module, Without(getattr(home, module), path))
    monkeypatch.setitem(vars(home.FEATURES), "missing", {})
    del home.FEATURES.missing  # So that it is probed again.

    check_the_capture(tmp_path, path[-1])


def rename_in(monkeypatch, module, function, old, new):
    """Really changes JAX: the function is defined again from its source, with another name."""
    source = re.sub(rf"\b{old}\b", new, inspect.getsource(getattr(module, function)))
    monkeypatch.setattr(module, function, getattr(module, function))
    exec(f"from __future__ import annotations\n{source}", vars(module))


@pytest.mark.parametrize("name", ["cache_miss", "jit_info", "kwargs"])
def test_a_name_inside_a_function_of_jaxs_has_changed(tmp_path, monkeypatch, name):
    rename_in(monkeypatch, private_jax.pjit, "_cpp_pjit", name, "renamed")
    monkeypatch.setitem(vars(private_jax.FEATURES), "missing", {})
    del private_jax.FEATURES.missing

    check_the_capture(tmp_path, name)


@pytest.mark.parametrize(
    "function",
    [
        "compilations.watch.signature_of",
        "compilations.watch.History.explain",
        "scopes.describe",
    ],
)
def test_a_change_that_no_probe_foresaw_gives_a_warning(tmp_path, monkeypatch, function):
    monkeypatch.setattr(f"nnxprof.capture.{function}", lambda *args, **kwargs: {}["moved"])

    with nnxprof.trace(tmp_path) as recording:
        gradient_step()(Net(), X)

    assert "naming-failed" in codes(recording.profile)


@pytest.mark.parametrize(("module", "name"), FLAX_NAMES)
def test_a_private_name_of_flax_is_gone(tmp_path, monkeypatch, module, name):
    import flax.linen  # noqa: F401

    def probed(wanted):
        real = sys.modules[wanted]
        return Without(real, name.split(".")) if wanted == module else real

    monkeypatch.setattr(private_flax, "optional_module", probed)

    check_the_capture(tmp_path, name.rpartition(".")[2])


def test_this_release_has_them_all():
    import equinox  # noqa: F401
    import flax.linen  # noqa: F401

    homes = (private_jax, private_dispatch, private_tracing)

    assert [home.FEATURES.missing for home in homes] == [{}] * 3
    assert private_flax.features().missing == {}


def names_in_the_code(home):
    """Each `module.name` that it reads or hooks, where the module is a private one of JAX's."""
    for node in ast.walk(ast.parse(Path(home.__file__).read_text())):
        pair = None
        if isinstance(node, ast.Attribute):
            pair = node.value, node.attr
        elif isinstance(node, ast.Tuple) and len(node.elts) == 3:
            pair = node.elts[0], getattr(node.elts[1], "value", None)
        if pair and isinstance(pair[1], str):
            owner = ast.unparse(pair[0]).removeprefix("private_jax.")
            module = getattr(vars(home).get(owner, vars(private_jax).get(owner)), "__name__", "")
            if module.startswith(("jax._src.", "jaxlib.")):
                yield f"{module.rpartition('.')[2]}.{pair[1]}"


def test_every_private_name_in_the_code_is_probed():
    homes = (private_jax, private_dispatch, private_tracing)
    needs = [names for home in homes for names, _ in home.FEATURES.needs.values()]
    probed = {
        ".".join(re.split("[./]", x)[:2]) for x in " ".join([*needs, private_aot.NEEDED]).split()
    }
    others = (private_aot, private_compiling)
    used = {x for home in (*homes, *others) for x in names_in_the_code(home)}

    assert len(used) > 25
    other_releases = {
        "pjit._create_pjit_jaxpr",
        "pjit._run_python_pjit",
        "partial_eval.trace_to_jaxpr",
    }
    assert sorted(used - probed - other_releases) == []
