"""What `inspect` accepts, and that it leaves all of it as it was."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from flax.training.train_state import TrainState

import nnxprof
from support.models import GPT, LinenCNN, train_step

X = jax.ShapeDtypeStruct((4, 8), jnp.float32)
TOKENS = jax.ShapeDtypeStruct((2, 8), jnp.int32)
LINEAR = 2 * 4 * 8 * 8 + 4 * 8


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train=True, mode="once"):
        x = self.encode(self.encode(x) if mode == "twice" else x)
        return self.drop(self.norm(x, use_running_average=not train), deterministic=not train)

    def encode(self, x):
        return self.linear(x)


class LinenNet(nn.Module):
    def setup(self):
        self.linear = nn.Dense(8)
        self.norm = nn.BatchNorm()
        self.drop = nn.Dropout(0.5, rng_collection="noise")

    def __call__(self, x, train=True, mode="once"):
        x = self.encode(self.encode(x) if mode == "twice" else x)
        return self.drop(self.norm(x, use_running_average=not train), deterministic=not train)

    def encode(self, x):
        return self.linear(x)


both = pytest.mark.parametrize("build", [Net, LinenNet])


def by_name(info):
    return {path.rpartition("/")[2]: module for path, module in info.modules.items()}


@both
def test_batch_statistics_dropout_and_static_arguments_need_no_flags(build):
    training = by_name(nnxprof.inspect(build(), X, True, mode="twice"))
    serving = by_name(nnxprof.inspect(build(), X, train=False))

    assert list(training) == list(serving) == [build.__name__, "linear", "norm", "drop"]
    assert (training["linear"].flops, serving["linear"].flops) == (2 * LINEAR, LINEAR)
    assert training["norm"].flops > serving["norm"].flops
    assert training["drop"].flops > serving["drop"].flops == 0
    assert training["norm"].params == 16
    assert training["norm"].vjp_flops > 2 * training["norm"].flops


@both
def test_a_method_is_given_by_name_by_function_or_bound(build):
    model = build()
    calls = [
        nnxprof.inspect(model, X, method="encode"),
        nnxprof.inspect(model, X, method=build.encode),
        nnxprof.inspect(model.encode, X),
    ]

    for info in calls:
        assert info.modules[build.__name__].flops == by_name(info)["linear"].flops == LINEAR


def test_the_table_has_a_row_for_each_module():
    lines = str(nnxprof.inspect(Net(), X)).splitlines()

    assert " ".join(lines[0].split()) == "Path Class Inputs Outputs Params FLOPs VJP FLOPs"
    assert " ".join(lines[2].split()) == "Net/linear Linear f32[4,8] f32[4,8] 72 544 1,592"
    assert len(lines) == 1 + 4


def test_no_state_changes():
    model = Net()
    before = jax.tree.leaves(model)
    call = Net.__call__

    str(nnxprof.inspect(model, X))

    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))
    assert Net.__call__ is call


def test_it_keeps_neither_the_model_nor_its_weights_alive():
    model = Net()
    kernel = weakref.ref(jax.tree.leaves(model.linear.kernel)[0])

    info = nnxprof.inspect(model, np.ones((4, 8)))
    del model
    gc.collect()

    assert kernel() is None
    assert info.modules["Net/linear"].inputs == ("f32[4,8]",)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nnx.eval_shape(lambda: nnx.Linear(10**6, 10**6, rngs=nnx.Rngs(0))),
        lambda: nn.Dense(10**6),
    ],
    ids=["nnx", "linen"],
)
def test_terabytes_of_weights_are_never_allocated(build):
    model, arrays = build(), len(jax.live_arrays())

    (layer,) = nnxprof.inspect(
        model, jax.ShapeDtypeStruct((1, 10**6), jnp.bfloat16)
    ).modules.values()

    assert (layer.params, layer.flops) == (10**12 + 10**6, 2 * 10**12 + 10**6)
    assert layer.vjp_flops >= 6 * 10**12
    assert len(jax.live_arrays()) <= arrays


def test_linen_variables_may_be_given_bound_or_passed_to_apply():
    model = LinenNet()
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    expected = str(nnxprof.inspect(model, X))

    assert str(nnxprof.inspect(model, X, variables=variables)) == expected
    assert str(nnxprof.inspect(model.bind(variables), X)) == expected
    assert str(nnxprof.inspect(model.apply, variables, X, mutable=["batch_stats"])) == expected


def test_random_streams_may_be_passed_to_the_call():
    drop = nnxprof.inspect(nnx.Dropout(0.5), X, rngs=(rngs := nnx.Rngs(0))).modules["Dropout"]

    assert drop.outputs == ("f32[4,8]",)
    assert rngs.default.count[...] == 0


def test_a_train_step_counts_both_passes_and_the_optimizer():
    def build():
        model = GPT(nnx.Rngs(0), layers=1)
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    model, optimizer = nnx.eval_shape(build)
    alone = nnxprof.inspect(model, TOKENS).modules

    info = nnxprof.inspect(train_step, model, optimizer, TOKENS)

    step = info.modules
    assert list(step) == [*alone, "[outside modules]", "[optimizer]"]
    assert [step[path].flops for path in alone] == [module.vjp_flops for module in alone.values()]
    assert step["[optimizer]"].flops > 10 * step["GPT"].params
    assert step["GPT"].vjp_flops is None
    assert "sqrt" in info.ir("[optimizer]", "stablehlo")
    whole = sum(module.flops for path, module in step.items() if "/" not in path)
    assert str(info).splitlines()[-1].split()[::5] == ["Total", f"{whole:,}"]


def test_a_linen_train_step_finds_its_optimizer_by_source():
    model, images = LinenCNN(), jax.ShapeDtypeStruct((2, 8, 8, 1), jnp.float32)

    def create(x):
        params = model.init(jax.random.key(0), x)["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

    @functools.partial(jax.jit, static_argnames="scale", donate_argnums=0)
    def step(state, x, scale):
        grads = jax.grad(lambda p: scale * state.apply_fn({"params": p}, x).sum())(state.params)
        return state.apply_gradients(grads=grads)

    info = nnxprof.inspect(functools.partial(step, scale=2), jax.eval_shape(create, images), images)

    assert info.modules["[optimizer]"].flops == 2 * info.modules["LinenCNN"].params
    assert [node.label for node in info.graph(1).nodes if node.kind == "input"] == ["x"]
    assert "tf.aliasing_output" in info.ir(level="stablehlo")


def test_a_model_that_is_a_pytree_is_traced_as_an_argument():
    model = eqx.filter_eval_shape(eqx.nn.Linear, 8, 8, key=jax.random.key(0))

    info = nnxprof.inspect(model, jax.ShapeDtypeStruct((8,), jnp.float32))

    assert info.flops == LINEAR // 4
    assert info.vjp_flops == info.flops + 2 * 2 * 8 * 8


def test_a_named_scope_is_a_row_and_its_modules_appear_once():
    class Scoped(Net):
        def __call__(self, x):
            with jax.named_scope("front"):
                return self.linear(x)

    modules = nnxprof.inspect(Scoped(), X).modules

    assert {path: module.flops for path, module in modules.items()} == {
        "Scoped": LINEAR,
        "Scoped/front": LINEAR,
        "Scoped/front/linear": LINEAR,
        "Scoped/drop": 0,
        "Scoped/norm": 0,
    }


@pytest.mark.devices(4)
def test_a_sharded_model_keeps_its_sharding_in_the_hlo():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.ones((4, 8)), jax.NamedSharding(mesh, jax.P("data")))

    info = nnxprof.inspect(Net(), x)

    assert info.modules["Net/linear"].flops == LINEAR
    assert "all-reduce(" in info.ir("Net/norm", "hlo")


@both
def test_a_model_that_a_function_closes_over_is_traced_as_an_argument(build):
    if build is Net:
        model = nnx.eval_shape(Net)
        info = nnxprof.inspect(lambda x: model(x), X)
    else:
        model = build()
        variables = jax.eval_shape(model.init, jax.random.key(0), X)
        info = nnxprof.inspect(lambda x: model.apply(variables, x, False), X)

    assert str(info) == str(nnxprof.inspect(model, X, build is Net))


@pytest.mark.devices(4)
@pytest.mark.not_on_oldest("it has no jax.reshard")
def test_settings_around_the_call_hold_for_what_is_asked_later():
    with jax.enable_x64(), jax.set_mesh(jax.make_mesh((4,), ("data",))):
        info = nnxprof.inspect(lambda x: jax.reshard(x, jax.P("data")) ** 2, np.ones(8))

    assert info.vjp_flops > info.flops == 8
    assert "f64[2]" in info.ir("[outside modules]", "hlo")


def test_a_mistyped_path_suggests_the_nearest():
    info = nnxprof.inspect(Net(), X)

    for look_up in (info.modules.__getitem__, info.ir, lambda path: info.graph(ops=path)):
        for typed in ("Net/liner", "linear"):
            with pytest.raises(nnxprof.NnxprofError, match="Did you mean 'Net/linear'"):
                look_up(typed)
    assert info.modules.get("nothing") is None


def closed_over():
    model = Net()
    return nnxprof.inspect(jax.jit(lambda x: model(x)), X)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: nnxprof.inspect(Net, X), "is a class"),
        (lambda: nnxprof.inspect({"kernel": X}, X), "Cannot inspect a dict"),
        (lambda: nnxprof.inspect(Net(), X, method="decode"), "it has __call__, encode"),
        (lambda: nnxprof.inspect(LinenNet(), X, method="decode"), "no method 'decode'"),
        (lambda: nnxprof.inspect(Net(), X, variables={}), "for Linen modules"),
        (lambda: nnxprof.inspect(LinenNet(), X, variables=X), "what `init` returned"),
        (closed_over, "Pass the object in"),
        (lambda: nnxprof.inspect(Net(), X).ir(level="ptx"), "Choose"),
        (lambda: nnxprof.inspect(Net(), X).graph(-1), "whole number"),
    ],
)
def test_misuse_names_the_next_step(call, advice):
    with pytest.raises(nnxprof.NnxprofError, match=advice):
        call()


def test_the_functions_in_a_returned_model_are_not_taken_for_hidden_arrays():
    model = eqx.nn.MLP(8, 8, 8, 1, jax.nn.relu, jax.nn.gelu, key=jax.random.key(0))

    info = nnxprof.inspect(lambda model, x: (jax.vmap(model)(x), model), model, X)

    assert list(info.warnings) == []
