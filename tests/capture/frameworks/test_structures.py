"""Paths for every way of putting NNX modules together, read from real traces."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

from support.layers import (
    BOTH,
    FORWARD,
    WIDTH,
    Layer,
    Net,
    X,
    forward_step,
    gradient_step,
    leaves,
    linear,
)


def test_sequential(record):
    profile = record(gradient_step(), nnx.Sequential(linear(), nnx.relu, linear()), X)

    assert leaves(profile) == {"Sequential/layers.0": BOTH, "Sequential/layers.2": BOTH}


def test_awkward_keys_come_back_as_they_were_written(record):
    keys = ["a/b", "x@y", "größe 层", "a:b;c#d", "jvp(x)", "[0]", "50%2F", "a.b", "x~2", "while"]

    class Experts(nnx.Module):
        def __init__(self):
            self.by_name = nnx.Dict({key: linear() for key in keys})

        def __call__(self, x):
            for key in keys:
                x = self.by_name[key](x)
            return x

    profile = record(forward_step(), Experts(), X)

    shown = ["a%2Fb", *keys[1:6], "50%252F", *keys[7:]]
    assert leaves(profile) == {f"Experts/by_name.{key}": FORWARD for key in shown}
    assert {profile.modules[path].params for path in leaves(profile)} == {WIDTH**2}


def test_attributes_named_like_jaxs_own_segments_are_rows(record):
    class Odd(nnx.Module):
        def __init__(self):
            self.body, self.cond, self.checkpoint = linear(), linear(), linear()

        def __call__(self, x):
            return self.checkpoint(self.cond(self.body(x)))

    profile = record(forward_step(), Odd(), X)

    assert set(leaves(profile)) == {"Odd/body", "Odd/cond", "Odd/checkpoint"}


def test_tied_weights_are_one_row_and_count_once(record):
    class Head(nnx.Module):
        def __call__(self, embed, x):
            return embed.attend(x)

    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(64, WIDTH, rngs=nnx.Rngs(0))
            self.fc, self.head = linear(), Head()

        def __call__(self, tokens):
            return self.head(self.embed, self.fc(self.embed(tokens)))

    profile = record(gradient_step(), Tied(), np.arange(40))

    assert leaves(profile) == {"Tied/embed": BOTH, "Tied/fc": BOTH}
    assert profile.modules["Tied/embed"].calls == 2
    assert profile.modules["Tied"].params == 64 * WIDTH + WIDTH**2


def test_a_module_shared_by_two_parents_is_charged_to_the_one_that_calls_it(record):
    net = Net()
    net.layers[1].fc = net.layers[0].fc

    profile = record(forward_step(), net, X)

    assert set(leaves(profile)) == {"Net/layers.0/fc", "Net/layers.1/fc"}
    assert profile.modules["Net"].params == WIDTH**2


def test_a_module_called_twice_is_one_row(record):
    class Twice(Layer):
        def __call__(self, x):
            return self.fc(self.fc(x))

    profile = record(gradient_step(), Twice(), X)

    assert leaves(profile) == {"Twice/fc": BOTH}
    assert profile.modules["Twice/fc"].calls == 2


def test_encode_and_decode_methods_are_one_model(record):
    class Coder(nnx.Module):
        def __init__(self):
            self.encoder, self.decoder = linear(), linear()

        def encode(self, x):
            return self.encoder(x)

        def decode(self, z):
            return self.decoder(z)

    step = gradient_step(lambda model, x: (model.decode(model.encode(x)) ** 2).sum())

    assert leaves(record(step, Coder(), X)) == {"Coder/encoder": BOTH, "Coder/decoder": BOTH}


def test_a_call_from_a_mixin_is_named_and_the_mixins_other_users_are_not(record):
    class Squares:
        def __call__(self, x):
            return x.T @ x

    class Mixed(Squares, nnx.Module):
        pass

    model = nnx.Sequential(Mixed())
    profile = record(jax.jit(lambda x: Squares()(model(x))), X)

    assert leaves(profile) == {"Sequential/layers.0": FORWARD}
    assert profile.modules["[outside modules]"].total_ms > 0


def test_a_call_to_the_base_class_opens_no_second_scope(record):
    class Doubled(Layer):
        def __call__(self, x):
            return 2 * super().__call__(x)

    profile = record(forward_step(), nnx.Sequential(Doubled()), X)

    assert leaves(profile) == {"Sequential/layers.0/fc": FORWARD}
    row = profile.modules["Sequential/layers.0"]
    assert (row.class_name, row.calls) == ("Doubled", 1)


def test_a_class_defined_during_the_capture_is_named(record):
    def define_and_run():
        class Late(nnx.Module):
            __module__ = "builtins"  # As under `exec`.

            def __call__(self, x):
                return x.T @ x

        forward_step()(Late(), X)

    assert leaves(record(define_and_run)) == {"Late": FORWARD}


def test_a_child_that_refers_to_its_parent_keeps_its_path(record):
    net = Net()
    net.layers[0].parent = net

    assert set(leaves(record(forward_step(), net, X))) == {"Net/layers.0/fc", "Net/layers.1/fc"}


def test_a_module_that_its_caller_does_not_hold_goes_by_its_class(record):
    stranger = Layer()

    profile = record(forward_step(), nnx.Sequential(lambda x: stranger(x)), X)

    assert leaves(profile) == {"Sequential/Layer/fc": FORWARD}
    assert profile.modules["Sequential/Layer"].params == WIDTH**2


@pytest.mark.parametrize("jit", [nnx.jit, jax.jit], ids=["nnx", "jax"])
@pytest.mark.parametrize("whole_step_jitted", [True, False])
def test_a_jitted_method_names_each_of_its_modules(record, jit, whole_step_jitted):
    class Jitted(Layer):
        @jit
        def __call__(self, x):
            return self.fc(x)

    model = nnx.Sequential(Jitted(), Jitted())

    profile = record(forward_step(), model, X) if whole_step_jitted else record(model, X)

    paths = ["Sequential/layers.0/fc", "Sequential/layers.1/fc"]
    assert leaves(profile) == dict.fromkeys(paths, FORWARD)
    assert [profile.modules[path].calls for path in paths] == [1, 1]


def test_threads_name_their_own_models(record):
    work = [(forward_step(), Net()), (forward_step(), nnx.Sequential(linear()))]

    def in_threads():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda pair: pair[0](pair[1], X), work))

    assert set(leaves(record(in_threads))) == {
        "Net/layers.0/fc",
        "Net/layers.1/fc",
        "Sequential/layers.0",
    }


def test_children_handed_to_other_threads_keep_their_paths(record):
    class Parallel(Net):
        def __call__(self, x):
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda layer: layer(x), self.layers))

    assert set(leaves(record(Parallel(), X))) == {"Parallel/layers.0/fc", "Parallel/layers.1/fc"}
