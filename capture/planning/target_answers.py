"""Answers as the target would, wherever JAX or the user's code asks what it is running on.

Code that picks a fused attention kernel by the backend would otherwise pick the CPU's, which stores
its scores, and Tunix drops its sharding constraints on a CPU.

While a step is traced, the planning thread is given the target's own devices, which can hold no
array. While `nnxprof plan` lets a script set itself up, CPU devices pass for the target's.
"""

import dis
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from traceback import walk_stack
from types import FrameType
from typing import Any

import jax
import jax.extend.backend

from nnxprof.capture import package_of
from nnxprof.capture.internals import private_aot
from nnxprof.capture.internals.hooks import (
    Hook,
    Patches,
    around_user_code,
    installed,
    public_modules,
)
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.planning.devices import CUDA_VERSION, CUDNN_VERSION, target_devices
from nnxprof.capture.planning.pool import pool_on
from nnxprof.processing.hardware.targets import Target

_COUNTS = ("device_count", "local_device_count", "process_count")
_OTHERS = ("default_backend", "devices", "local_devices", "process_index", "process_indices")
_REAL: dict[str, Any] = {name: getattr(jax, name) for name in (*_COUNTS, *_OTHERS)}
_REAL["get_backend"] = jax.extend.backend.get_backend
_NAMES = {"gpu": ("gpu", "cuda"), "tpu": ("tpu",)}  # The names that JAX accepts for each backend.


@dataclass
class _Answers:
    backend: str
    by_question: Mapping[str, Callable[..., Any]]
    asked: set[str] = field(default_factory=set)
    modules_before: frozenset[str] = field(default_factory=lambda: frozenset(sys.modules))
    forgetting: list[Callable[[], object]] = field(default_factory=list)  # To call afterwards.


class _Thread(threading.local):
    answers: _Answers | None = None


_planning = _Thread()
_for_the_script: list[_Answers] = []
_one_at_a_time = threading.RLock()


@around_user_code
def as_if_on(target: Target) -> Iterator[set[str]]:
    """Answers for the target on this thread. Yields the names of the functions that are asked."""
    cuda = target.gpu and private_aot.cuda_queries(
        target.gpu.capability, CUDA_VERSION, CUDNN_VERSION
    )
    of_cuda = {name: answer for _, name, answer in cuda or ()}
    answers = _Answers(target.backend, _of_devices(target) | of_cuda)
    hooks: list[Hook] = [(x, name, functools.partial(_asking, name)) for x, name, _ in cuda or ()]
    hooks += private_aot.foreign_mesh_hooks(lambda: _planning.answers is not None)
    hooks.append((jax, "make_mesh", _with_the_targets_devices))
    # A context of its own keeps JAX from reusing, in a real run, what was traced for the target.
    with _one_at_a_time, installed(hooks), NAMING((None, object())):
        outer, _planning.answers = _planning.answers, answers
        try:
            _replace_everywhere(_REAL, _ASKING)
            yield answers.asked
        finally:
            _planning.answers = outer
            if not outer and not _for_the_script:
                _replace_everywhere(_ASKING, _REAL)
            for forget in answers.forgetting:
                with suppress(Exception):  # The user's object may be frozen.
                    forget()


def _with_the_targets_devices(make_mesh: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_mesh)
    def make(*args: Any, devices: Any = None, **kwargs: Any) -> Any:
        if devices is None and _planning.answers:
            devices = _planning.answers.by_question["devices"]()
        return make_mesh(*args, devices=devices, **kwargs)

    return make


def _of_devices(target: Target) -> dict[str, Callable[..., Any]]:
    devices = target_devices(target)

    def local(process_index: int | None = None, *args: Any, **kwargs: Any) -> list[Any]:
        return [x for x in devices if x.process_index == (process_index or 0)]

    return {
        "default_backend": lambda: target.backend,
        "devices": lambda *args, **kwargs: list(devices),
        "local_devices": local,
        "device_count": lambda *args, **kwargs: len(devices),
        "local_device_count": lambda *args, **kwargs: len(local()),
        "process_count": lambda *args, **kwargs: len(devices) // len(local()),
        "process_indices": lambda *args, **kwargs: sorted({x.process_index for x in devices}),
        "process_index": lambda *args, **kwargs: 0,
        "get_backend": lambda *args, **kwargs: devices[0].client,
    }


def _asking(question: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `real` to answer for the target only during a plan, so a kept wrapper is harmless."""

    @functools.wraps(real)
    def ask(*args: Any, **kwargs: Any) -> Any:
        answers, caller = _planning.answers, sys._getframe(1)
        if not answers or "cpu" in (*args, *kwargs.values()) or _is_importing(answers, caller):
            is_the_scripts = _for_the_script and not _knows_the_truth(caller)
            answers = _for_the_script[0] if is_the_scripts else None
        else:
            answers.forgetting += _ways_to_forget(caller)
        if not answers or question not in answers.by_question:
            return real(*args, **kwargs)
        names = (x for x in (*args, *kwargs.values()) if isinstance(x, str) and question in _REAL)
        if (name := next(names, "cpu")) not in ("cpu", *_NAMES[answers.backend]):
            raise RuntimeError(f"Unknown backend {name}. The plan is for {answers.backend}.")
        answers.asked.add(question)
        return answers.by_question[question](*args, **kwargs)

    return ask


_ASKING = {question: _asking(question, real) for question, real in _REAL.items()}


def _is_importing(answers: _Answers, caller: FrameType) -> bool:
    """Whether the step is importing a module, which would keep the answer for the real run."""
    modules = (x.f_globals for x, _ in walk_stack(caller) if x.f_code.co_name == "<module>")
    names = {each.get("__name__") for each in modules}
    return any(name in sys.modules for name in names - answers.modules_before)


def _ways_to_forget(caller: FrameType) -> Iterator[Callable[[], object]]:
    """Yields a function that clears the cache of each call in progress that keeps its result.

    The call may be under `functools.cache` or `cached_property`, or fill a variable that is None.
    """
    for frame, _ in walk_stack(caller):
        code, variables = frame.f_code, frame.f_locals
        if code is functools.cached_property.__get__.__code__:
            kept, name = vars(variables["instance"]), variables["self"].attrname
            yield functools.partial(kept.pop, name, None)
        if _knows_the_truth(frame) or code.co_name == "__init__":
            continue
        owner: Any = variables.get("self", variables.get("cls"))
        classes = (owner if issubclass(type(owner), type) else type(owner)).__mro__
        for scope in frame.f_globals, *map(vars, classes):
            for value in list(scope.values()):
                if type(value) is property:
                    value = value.fget
                elif type(value) in (classmethod, staticmethod):
                    value = value.__func__
                is_cache = type(value) is functools._lru_cache_wrapper
                if is_cache and getattr(inspect.unwrap(value), "__code__", None) is code:
                    yield value.cache_clear
        for store in dis.get_instructions(code):
            name = store.argval
            if store.opname == "STORE_GLOBAL" and frame.f_globals.get(name, ...) is None:
                yield functools.partial(frame.f_globals.update, {name: None})
            elif store.opname == "STORE_ATTR" and inspect.getattr_static(owner, name, ...) is None:
                yield functools.partial(setattr, owner, name, None)


def _knows_the_truth(caller: FrameType) -> bool:
    """Whether the caller is JAX or nnxprof, which must see the CPU to run the script's set-up."""
    return package_of(caller) in ("jax", "jaxlib", "nnxprof")


def _replace_everywhere(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Swaps functions in JAX's public modules, and in each module that imported one by name."""
    for _, attributes in public_modules():  # JAX's own code goes on with its real backend.
        for name in old.keys() & attributes.keys():
            if attributes[name] is old[name]:
                attributes[name] = new[name]


def set_up_as_if_on(target: Target) -> None:
    """For the rest of the process, CPU devices pass for the target's.

    There is one device more than the target has. It stands for the host, so that what the script
    keeps in `jax.devices("cpu")` is not counted against the target. The script is a single process
    with all the devices, since it could not make the other processes' part of an array.
    """

    def on_the_host() -> list[Any]:
        return every_device(_REAL["get_backend"]())[-1:]

    def answer(question: str, *args: Any, **kwargs: Any) -> Any:
        if question.endswith(("devices", "device_count")) and "cpu" in (*args, *kwargs.values()):
            return on_the_host() if question.endswith("devices") else 1
        return target.backend if question == "default_backend" else _REAL[question]()

    def is_disguised(owner: Any, caller: FrameType) -> bool:
        if _knows_the_truth(caller):
            return False
        return owner is _REAL["get_backend"]() or owner in _REAL["devices"]()

    by_question = {question: functools.partial(answer, question) for question in _REAL}
    _for_the_script.append(_Answers(target.backend, by_question))
    _replace_everywhere(_REAL, _ASKING)
    private_aot.keep_to_cpus(target.devices + 1, _NAMES[target.backend])
    every_device = private_aot.disguise_cpus(target.devices, _facts_of(target), is_disguised)
    Patches().install([(jax.nn, "dot_product_attention", _without_cudnn)])


def has_script_asked(question: str) -> bool:
    return any(question in answers.asked for answers in _for_the_script)


def _facts_of(target: Target) -> dict[str, Any]:
    """The attributes of one of the target's devices."""

    def memory_stats() -> dict[str, int]:
        pool = pool_on(target)  # The script may have set the fraction since it began.
        limit = pool.limit_bytes or pool.usable_bytes
        return {"bytes_limit": limit, "bytes_in_use": 0, "peak_bytes_in_use": 0}

    facts = {"platform": target.backend, "memory_stats": memory_stats}
    if not target.gpu:
        return facts | {"device_kind": re.sub("e$", " lite", str(target.chip.model))}  # "TPU v5e"
    capability = ".".join(map(str, target.gpu.capability))
    return facts | {"device_kind": target.gpu.name, "compute_capability": capability}


def _without_cudnn(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Drops `implementation=` outside a plan, as set-up such as Linen's `init` runs on the CPU."""

    @functools.wraps(attend)
    def either(*args: Any, implementation: str | None = None, **kwargs: Any) -> Any:
        chosen = implementation if _planning.answers else None
        return attend(*args, implementation=chosen, **kwargs)

    return either
