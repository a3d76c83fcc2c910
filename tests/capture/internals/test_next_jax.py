"""Without any one private name, the step still runs, the trace is kept and a warning says so."""

import jax
import numpy as np
import pytest

import nnxprof
from nnxprof.capture.internals import private_dispatch, private_flax, private_jax
from support.layers import Net, X, codes, gradient_step

NAMES = sorted(
    {
        (library.__name__.rpartition(".")[2], name)
        for library in (private_jax, private_flax)
        for names, _ in library.FEATURES.needs.values()
        for name in names.split()
    }
)


class Without:
    """A module as nnxprof would see it in a later release. JAX itself still has the name."""

    def __init__(self, real, path):
        self._real, self._path = real, path

    def __getattr__(self, name):
        if [name] == self._path:
            raise AttributeError(name)
        value = getattr(self._real, name)
        return Without(value, self._path[1:]) if name == self._path[0] else value


@pytest.mark.parametrize(("library", "name"), NAMES)
def test_a_private_name_is_gone(tmp_path, monkeypatch, library, name):
    home = {"private_jax": private_jax, "private_flax": private_flax}[library]
    module, *path = name.split(".")
    model, step = Net(), gradient_step()
    expected, _ = step(model, X)
    monkeypatch.setattr(home, module, Without(getattr(home, module), path))
    monkeypatch.setitem(vars(home.FEATURES), "missing", {})
    del home.FEATURES.missing  # So that it is probed again.

    with nnxprof.trace(tmp_path) as recording:
        result, _ = jax.block_until_ready(step(model, X))

    profile = recording.profile
    np.testing.assert_array_equal(result, expected)
    assert "unsupported-jax" in codes(profile)
    assert any(f"`{path[-1]}`" in notice.message for notice in profile.warnings)
    assert profile.modules["Net/layers.1/fc"].total_ms > 0


def test_this_release_has_them_all():
    assert private_jax.FEATURES.missing == private_flax.FEATURES.missing == {}
    assert private_dispatch.FEATURES.missing == {}
