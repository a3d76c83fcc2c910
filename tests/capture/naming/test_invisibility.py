"""A program sees the same classes, methods and errors with names on as without them."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import random
import subprocess
import sys

import cloudpickle
import pytest
from flax import nnx

import nnxprof
from nnxprof.capture.internals.hooks import StandIn
from support.layers import Layer, X

NAMES = ("__call__", "encode", "decode")


class Descriptor:
    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner=None):
        return self if instance is None else functools.partial(self.function, instance)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def generating(function):
    def generate(self, x):
        yield function(self, x)

    return generate


KINDS = [
    lambda function: function,
    classmethod,
    lambda function: staticmethod(functools.partial(function, None)),
    lambda function: property(lambda self: functools.partial(function, self)),
    lambda function: functools.partialmethod(function, train=True),
    functools.singledispatchmethod,
    Descriptor,
    decorated,
    generating,
]


def method(label):
    def run(self, x, *, train: bool = False):
        """Says which method ran."""
        if x < 0:
            raise ValueError(label)
        return label, train

    run.__qualname__ = label
    return run


def grow(classes, chance):
    """Adds a module or a mixin, and may then give an older class another's method, or take one."""
    name, is_module = f"C{len(classes)}", chance.random() < 0.75
    bases = chance.sample(classes, min(len(classes), chance.randrange(3)))
    names = chance.sample(NAMES, chance.randrange(4))
    body = {key: chance.choice(KINDS)(method(f"{name}.{key}")) for key in names}
    with contextlib.suppress(TypeError):  # Those bases have no order.
        classes.append(type(name, (*bases, nnx.Module) if is_module else tuple(bases), body))
    if not classes:
        return
    source, target, key = chance.choice(classes), chance.choice(classes), chance.choice(NAMES)
    action = chance.randrange(6)
    if action == 0 and key in vars(source):
        setattr(target, key, vars(source)[key])
    elif action == 1 and key in vars(target):
        delattr(target, key)
    elif action == 2:
        setattr(target, key, method(f"{target.__name__}.later"))


def outcome(action, *arguments):
    try:
        result = action(*arguments)
        return list(result) if inspect.isgenerator(result) else result
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        return type(error), str(error) if isinstance(error, ValueError) else None


def observe(classes):
    probes = (
        lambda x: x(1),
        lambda x: x(-1),
        lambda x: x(),
        lambda x: str(inspect.signature(x)),
        lambda x: inspect.getfullargspec(x),
        lambda x: (x.__name__, x.__doc__),
        lambda x: (inspect.ismethod(x), inspect.isfunction(x), inspect.isgeneratorfunction(x)),
    )
    seen = []
    for cls in classes:
        instance = cls()
        seen.append(sorted(key for key in vars(cls) if key in NAMES))
        for key in (key for key in NAMES if hasattr(instance, key)):
            seen += [(cls.__name__, key, outcome(x, getattr(instance, key))) for x in probes]
    return seen


def history(seed, block):
    classes, chance, seen = [], random.Random(seed), []
    for context in (contextlib.nullcontext, block, contextlib.nullcontext, block):
        with context():
            for _ in range(3):
                grow(classes, chance)
                seen += observe(classes)
        seen += observe(classes)
    left = [x for cls in classes for x in vars(cls).values() if type(x) is StandIn]
    return seen, left


@pytest.mark.parametrize("seed", range(25))
def test_any_hierarchy_behaves_alike_during_a_block_and_after_it(seed):
    assert history(seed, nnxprof.scopes) == history(seed, contextlib.nullcontext)


@pytest.mark.not_on_oldest("its layers cannot be pickled")
def test_a_model_pickled_with_names_on_loads_without_nnxprof(tmp_path):
    class Local(nnx.Module):
        def __call__(self, x):
            return x + 1

    with nnxprof.scopes():
        (tmp_path / "model").write_bytes(cloudpickle.dumps(Local()))
        twins = pickle.loads(pickle.dumps(Layer())), copy.deepcopy(Layer())

    load = (
        "import pickle, sys; print(pickle.load(open('model', 'rb'))(1), 'nnxprof' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", load], cwd=tmp_path, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"2", b"False"]
    assert all((twin(X) == Layer()(X)).all() for twin in twins)


def test_a_dataclasss_function_default_is_the_function_itself():
    with nnxprof.scopes():

        @dataclasses.dataclass
        class Activated(nnx.Module):
            activation: object = method("default")

        during = Activated().activation

    assert type(during) is type(Activated().activation) is type(method)


@pytest.mark.parametrize("stage", ["start", "undo"])
@pytest.mark.parametrize("lines", [1, 30, 300, 3000])
def test_an_interrupt_at_any_point_leaves_no_wrapper(stage, lines):
    before, counted = dict(vars(Layer)), []

    def interrupt(frame, event, argument):
        if frame.f_code.co_filename.endswith("methods.py"):
            if counted or frame.f_code.co_name == stage:
                counted.append(event)
            if len(counted) == lines:
                raise KeyboardInterrupt  # This also ends the tracing.
            return interrupt
        return None

    sys.settrace(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt), nnxprof.scopes():
            pass
    finally:
        sys.settrace(None)

    assert len(counted) == lines
    assert all(vars(Layer)[key] is value for key, value in before.items())
    assert type(vars(nnx.Linear)["__call__"]) is not StandIn
