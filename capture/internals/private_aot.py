"""The private names of JAX that only plans use. A plan is refused if one is missing."""

import copy
import dataclasses
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple, cast

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.features import Features, last_part, optional_module
from nnxprof.capture.internals.hooks import Hook, Patches, inside, shielded
from nnxprof.capture.internals.private_jax import (
    ad,
    ad_checkpoint,
    distributed,
    mlir,
    pjit,
    xla_client,
)
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.protos import declare

_ATTENTION = "jax._src.cudnn.fused_attention_stablehlo"
compiler, config, dispatch, lib, meshes, shard_map, xla_bridge = (
    optional_module(f"jax._src.{name}")
    for name in ("compiler", "config", "dispatch", "lib", "mesh", "shard_map", "xla_bridge")
)
pxla = optional_module("jax._src.interpreters.pxla")
# A plan without one of these would silently be of another program.
NEEDED = """ad.linearize attention.check_cudnn_version attention.check_compute_capability
    attention.is_cuda_compute_capability_equal dispatch.get_intermediate_shardings
    dispatch.xla_primitive_callable/_apply_primitive distributed.State.initialize lib.cuda_versions
    mesh.Mesh._internal_device_list mesh.thread_resources mlir.lower_jaxpr_to_module
    pjit._infer_params pjit._resolve_and_lower pjit.fun_name pxla._maybe_get_and_check_in_shardings
    pxla._maybe_get_and_check_out_shardings shard_map._shmap_checks
    xla_bridge._backend_factories xla_bridge._discover_and_register_pjrt_plugins
    xla_bridge._plugin_callbacks xla_bridge._topology_factories xla_client.Client.devices
    xla_client.Device.platform xla_client.DeviceList xla_bridge._get_backend_uncached
    pjit.jit_trace/jit_func pjit.jit_trace/args pjit.jit_trace/kwargs pjit.jit_trace/consts
    compiler.backend_compile_and_load xla_client.generate_pjrt_gpu_plugin_options
    xla_client.CompileOptions.ParseFromString pjit.canonicalize_sharding pjit._get_new_mesh
    attention._custom_name_maps ad_checkpoint.checkpoint/fun_remat
    ad_checkpoint.remat_p.bind pjit.PjitInfo.donate_argnums pjit._cpp_pjit pjit._get_fastpath_data
    config.enable_remat_opt_pass"""

OLDEST_JAX = (0, 10, 2)
CUDNN_QUERY = "check_cudnn_version"  # Every use of cuDNN's attention calls it.
_LIST = "_internal_device_list"
_absent: set[Any] = set()
_Around = Callable[[str], AbstractContextManager[None]]  # Is given the function's name.


def require_features() -> None:
    if jax.__version_info__ < OLDEST_JAX:
        raise NnxprofError(
            f"Plans need JAX {'.'.join(map(str, OLDEST_JAX))} or later, and this is "
            f"{jax.__version__}. Plan in an environment of its own, or upgrade JAX."
        )
    modules = globals() | {"attention": optional_module(_ATTENTION), "mesh": meshes}
    if name := Features(modules, {"plans": (NEEDED, "")}).missing.get("plans"):
        raise NnxprofError(
            f"nnxprof cannot plan with JAX {jax.__version__}, which has no "
            f"`{last_part(name)}`. Upgrade nnxprof, or use an earlier JAX."
        )


def _unshielded(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """Like `shielded`, but a fault is raised, since going on would plan another program."""
    return lambda original: functools.partial(ours, original)


def register_cuda_plugin() -> None:
    """Registers the plugin, which JAX skips without CUDA's runtime. Compiling needs no runtime."""
    xla_bridge._discover_and_register_pjrt_plugins()
    if "cuda" not in xla_bridge._topology_factories:
        name = next(x for x in ("xla_cuda13", "xla_cuda12") if find_spec(f"jax_plugins.{x}"))
        importlib.import_module(f"jax_plugins.{name}").initialize()
        for callback in xla_bridge._plugin_callbacks:  # Such as that of `custom_partitioning`.
            callback(c_api=xla_bridge._backend_factories["cuda"].c_api)


def loading_hooks(around: Callable[[], AbstractContextManager[None]]) -> list[Hook]:
    """Hooks that make JAX load the installed compilers inside `around()`."""
    loaders = ("discover_pjrt_plugins", "make_tpu_client")
    return [(xla_bridge, name, inside(lambda *_: around())) for name in loaders]


def gpu_client_options() -> Mapping[str, Any]:
    """The GPU client's options, as JAX reads them from the environment. May raise ValueError."""
    return dict(xla_client.generate_pjrt_gpu_plugin_options())


def compiling_hook(devices: Sequence[Any], limit_bytes: int) -> Hook:
    """Makes this thread compile for `devices`, in place of the devices with the same ids.

    XLA is told the allocator's limit, as JAX does for a real device. Python has no setter for that.
    """
    thread, by_id = threading.get_ident(), {device.id: device for device in devices}
    fields = {"Options": "Build build 3", "Build": "int64 device_memory_size 15"}
    limit = declare("compile", fields)["Options"](build={"device_memory_size": limit_bytes})

    def hooked(proceed: Any, backend: Any, module: Any, used: Any, options: Any, *rest: Any) -> Any:
        if threading.get_ident() == thread and backend.platform == devices[0].client.platform:
            backend = devices[0].client
            used = xla_client.DeviceList(tuple(by_id[device.id] for device in used))
            merged = options.SerializeAsString() + limit.SerializeToString()
            options = options.ParseFromString(merged)
        return proceed(backend, module, used, options, *rest)

    return compiler, "backend_compile_and_load", _unshielded(hooked)


def without_compilers_remat() -> AbstractContextManager[object]:
    """A context in which this thread compiles without XLA's own rematerialisation pass."""
    return cast(AbstractContextManager[object], config.enable_remat_opt_pass(False))


def attention_names_hook(rename: Callable[[str], str]) -> Hook:
    """Changes the targets of the calls to cuDNN's attention that this thread lowers."""
    thread = threading.get_ident()

    class Names(dict[Any, str]):
        def __getitem__(self, key: Any) -> str:
            name = super().__getitem__(key)
            return rename(name) if threading.get_ident() == thread else name

    return optional_module(_ATTENTION), "_custom_name_maps", Names


def compiler_options(lowered: Any) -> Any:
    """The compiler options that were given to `jax.jit`, which the program's text lacks."""
    return getattr(lowered, "lowered", lowered)._lowering._compiler_options_kvs  # NNX wraps it.


def offloaded_to(sharding: Any) -> str | None:
    kind = getattr(sharding, "memory_kind", None)
    return kind if kind == "pinned_host" else None


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def cuda_queries(
    capability: tuple[int, int], cuda: tuple[int, int], cudnn: tuple[int, int]
) -> list[tuple[Any, str, Callable[..., Any]]]:
    """The functions with which JAX's attention asks about the GPU, each with a replacement."""
    attention = optional_module(_ATTENTION)

    def asked(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    queries: list[tuple[Any, str, Callable[..., Any]]] = [
        (attention, CUDNN_QUERY, lambda: cudnn[0] * 10_000 + cudnn[1] * 100),
        (attention, "check_compute_capability", lambda text: capability >= asked(text)),
        (attention, "is_cuda_compute_capability_equal", lambda text: capability == asked(text)),
    ]
    if getattr(lib, "cuda_versions", None):
        queries += [
            (lib.cuda_versions, "cuda_runtime_get_version", lambda: cuda[0] * 1000 + cuda[1] * 10)
        ]
    return queries


def entered_mesh() -> Any:
    """The mesh of the older `with mesh:`, which is empty outside such a block."""
    return meshes.thread_resources.env.physical_mesh


@contextmanager
def as_entered_mesh(mesh: Any) -> Iterator[None]:
    """Acts as `with mesh:` without its warning, as libraries such as Tunix look only there."""
    resources = meshes.thread_resources
    before = resources.env
    resources.env = before.with_mesh(mesh)
    try:
        yield
    finally:
        resources.env = before


class Given(NamedTuple):
    """An argument of a jitted call, before JAX drops those that the function does not read."""

    name: str
    aval: Any
    sharding: Any


def arguments_hook(watch: Callable[[list[Given]], None]) -> Hook:
    def hooked(lower: Any, arguments: Any, **params: Any) -> Any:
        jaxpr, stated = params["jaxpr"], params["in_shardings"]
        names = getattr(jaxpr, "jaxpr", jaxpr).debug_info.safe_arg_names(len(arguments))
        watch(
            [
                Given(name, x.aval, own if isinstance(own, jax.sharding.Sharding) else x.sharding)
                for name, x, own in zip(names, arguments, stated, strict=True)
            ]
        )
        return lower(arguments, **params)

    return pjit, "_resolve_and_lower", _unshielded(hooked)


Replacing = Callable[[Callable[..., Any]], Callable[[Any], Any]]  # Makes a `Hook`'s third part.


def remat_policy_hook(replacing: Replacing, choose: Callable[[Any], Any]) -> Hook:
    """`choose` replaces the policy in each call of a remat, which may have been made earlier."""

    def bind(proceed: Any, *args: Any, **params: Any) -> Any:
        if sys._getframe(2).f_code.co_name == "fun_remat":
            params["policy"] = choose(params["policy"])
        return proceed(*args, **params)

    return ad_checkpoint.remat_p, "bind", replacing(bind)


def resharding_hook(replacing: Replacing, choose: Callable[[Any, Any], Any]) -> Hook:
    """`choose(aval, sharding)` gives an argument of a lowered function another sharding, or None.

    A result that had the same shape and stated sharding as such an argument gets the new one too.
    """

    def lower(proceed: Any, arguments: Any, **params: Any) -> Any:
        arguments, stated, moved = list(arguments), list(params["in_shardings"]), {}
        for number, argument in enumerate(arguments):
            is_stated = isinstance(stated[number], jax.sharding.Sharding)
            old = stated[number] if is_stated else argument.sharding
            if new := choose(argument.aval, old):
                arguments[number] = argument.replace(sharding=new, committed=True)
                stated[number] = new if is_stated else stated[number]
                moved[argument.shape, getattr(old, "spec", None)] = new
        results = zip(params["jaxpr"].out_avals, params["out_shardings"], strict=True)
        params["out_shardings"] = tuple(
            moved.get((aval.shape, old.spec), old) if hasattr(old, "spec") else old
            for aval, old in results
        )
        return proceed(arguments, **params | {"in_shardings": tuple(stated)})

    return pjit, "_resolve_and_lower", replacing(lower)


def _jaxs_jit(function: Any) -> Any:
    """The `jax.jit` inside a function of `nnx.jit`, or else the function itself."""
    return getattr(function, "jitted_fn", function)


def is_jit(function: Any) -> bool:
    """Whether `jax.jit` or `nnx.jit` has made the function."""
    return hasattr(_jaxs_jit(function), "_jit_info")


def states_shardings(function: Any) -> bool:
    """Whether the function is jitted with `in_shardings=`."""
    info = getattr(_jaxs_jit(function), "_jit_info", None)
    return bool(info and info.user_specified_in_shardings)


def donated_by(jitted: Any) -> tuple[int, ...]:
    return tuple(_jaxs_jit(jitted)._jit_info.donate_argnums)


def donating(jitted: Any, numbers: Sequence[int]) -> Any:
    """A copy of a function of `jax.jit` or `nnx.jit`, with these `donate_argnums`."""
    inner = _jaxs_jit(jitted)
    function, info = inner._fun, inner._jit_info._replace(donate_argnums=tuple(numbers))
    if inner is jitted:
        return pjit._cpp_pjit(function, info)
    outer = copy.copy(jitted)
    fields = {"donate_argnums": frozenset(numbers), "ctxtag": outer}
    known = {x.name: fields[x.name] for x in dataclasses.fields(function) if x.name in fields}
    outer.jitted_fn = pjit._cpp_pjit(dataclasses.replace(function, **known), info)
    return outer


def slow_calls_hook(applies: Callable[[], bool]) -> Hook:
    """While `applies()`, turns off JAX's C++ fast path, so that `stage_hooks` see each call."""

    def remembered(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        return None if applies() else proceed(*args, **kwargs)

    return pjit, "_get_fastpath_data", shielded(remembered)


def refusing_leaks_hook() -> Hook:
    """Refuses a leaked tracer, which JAX would lower as an argument and refuse only in a run."""

    def checked(infer: Any, *args: Any, **kwargs: Any) -> Any:
        traced = infer(*args, **kwargs)
        has_tracers = any(isinstance(x, jax.core.Tracer) for x in traced[0].consts)
        if has_tracers and not private_jax.is_staging():
            raise NnxprofError(
                "The step uses an array that has leaked from a transform, so it could not run. "
                "Plan it inside `with jax.checking_leaks():` to find that array."
            )
        return traced

    return pjit, "_infer_params", _unshielded(checked)


def foreign_mesh_hooks(applies: Callable[[], bool]) -> list[Hook]:
    """Lets a function name a mesh of other devices, whose shape is that of the mesh in force."""

    def in_force(mesh: Any) -> Any:
        current = jax.sharding.get_abstract_mesh()
        is_alike = applies() and mesh is not None and mesh.shape_tuple == current.shape_tuple
        return current if is_alike else mesh

    def without_devices(intermediate_shardings: Any, jaxpr: Any) -> Any:
        return [] if applies() else intermediate_shardings(jaxpr)

    def on_target(checks: Any, mesh: Any, *args: Any, **kwargs: Any) -> Any:
        return checks(in_force(mesh), *args, **kwargs)

    def moved(sharding: Any) -> Any:
        current = jax.sharding.get_mesh()
        is_named = isinstance(sharding, jax.NamedSharding)
        if is_named and sharding.mesh.shape_tuple == current.shape_tuple:
            return sharding.update(mesh=current, memory_kind=offloaded_to(sharding))
        return sharding

    def with_moved_shardings(lower: Any, *args: Any, **params: Any) -> Any:
        for name in ("in_shardings", "out_shardings") if applies() else ():
            params[name] = tuple(map(moved, params[name]))
        return lower(*args, **params)

    def in_context(canonicalize: Any, sharding: Any, *args: Any, **kwargs: Any) -> Any:
        return canonicalize(over_target(sharding), *args, **kwargs)

    def all_in_context(new_mesh: Any, *args: Any, shardings: Any = None) -> Any:
        return new_mesh(*args, shardings=jax.tree.map(over_target, shardings))

    def entering(init: Any) -> Any:  # It replaces a method, and a `partial` would not bind.
        return lambda context, mesh: init(context, with_device(mesh))

    def over_target(sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding) or not applies():
            return sharding
        return sharding.update(mesh=with_device(sharding.mesh), memory_kind=None)

    def with_device(mesh: Any) -> Any:
        """The mesh for the target. Its axes keep their types, so JAX refuses what a run would."""
        is_mesh = isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)
        if not is_mesh or mesh.empty or (current := in_force(mesh)) is mesh:
            return mesh
        return current.update(axis_types=mesh.axis_types)

    # Every `out_sharding=` passes through it, in a module that has imported it by its name.
    inside_jax = [x for name, x in list(sys.modules.items()) if name.startswith("jax._src.")]
    return [
        *((module, "canonicalize_sharding", _unshielded(in_context)) for module in inside_jax),
        (pjit, "_get_new_mesh", _unshielded(all_in_context)),
        (jax.sharding.use_abstract_mesh, "__init__", entering),
        (pjit, "_resolve_and_lower", _unshielded(with_moved_shardings)),
        (dispatch, "get_intermediate_shardings", _unshielded(without_devices)),
        (shard_map, "_shmap_checks", _unshielded(on_target)),
    ]


class _WithMemories:
    device_kind, process_index = "GPU", 0
    client = SimpleNamespace(process_index=lambda: 0)

    def addressable_memories(self) -> list[str]:
        return ["device", "pinned_host", "unpinned_host"]

    def default_memory(self) -> Any:
        return SimpleNamespace(kind=None)


def give_memories_to(devices: Iterable[Any]) -> None:
    """Lets a sharding over GPUs that are not there keep its `memory_kind`.

    XLA describes such a GPU without its memories, so `NamedSharding` drops "pinned_host" as it is
    made, and offloaded arrays would be planned on the device. Its constructor is C++, and asks the
    mesh for its list of devices. The patches answer that one question with a device that has
    memories. They last for the process, as shardings are made before a plan begins, and change
    nothing for a mesh of real devices.
    """
    _absent.update(devices)
    _patch()


def _is_absent(mesh: Any) -> bool:
    is_concrete = isinstance(mesh, jax.sharding.Mesh) and not mesh.empty
    return is_concrete and mesh.devices.flat[0] in _absent


@functools.cache
def _patch() -> None:
    with_memories = xla_client.DeviceList((_WithMemories(),))

    def of_mesh(original: Any) -> property:
        def devices(mesh: Any) -> Any:
            is_from_python = _LIST in sys._getframe(1).f_code.co_names
            if is_from_python or not _is_absent(mesh):
                return original.__get__(mesh, type(mesh))
            return with_memories

        return property(devices)

    def of_sharding(original: Any) -> property:
        def devices(sharding: Any) -> Any:
            found = original.__get__(sharding)
            return sharding.mesh._internal_device_list if found is with_memories else found

        return property(devices)

    def unchecked(check: Any, executable: Any, shardings: Any, *args: Any, **kwargs: Any) -> Any:
        """Skips the check, as the executable reports no memory kinds and JAX would refuse it."""
        named = (x for x in shardings if isinstance(x, jax.NamedSharding) and x.memory_kind)
        if any(_is_absent(x.mesh) for x in named):
            return shardings
        return check(executable, shardings, *args, **kwargs)

    checks = ("_maybe_get_and_check_in_shardings", "_maybe_get_and_check_out_shardings")
    Patches().install(
        [
            (jax.sharding.Mesh, _LIST, of_mesh),
            (jax.NamedSharding, _LIST, of_sharding),
            *((pxla, name, _unshielded(unchecked)) for name in checks),
        ]
    )


def gradient_hook(before: Callable[[], None]) -> Hook:
    """Calls `before` ahead of the forward pass of each gradient."""

    def linearize(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        return proceed(*args, **kwargs)

    return ad, "linearize", shielded(linearize)


def stage_hooks(around_tracing: _Around, around_lowering: _Around) -> list[Hook]:
    """Hooks that put a context around the tracing and the lowering of each jitted function."""
    return [
        (pjit, "_infer_params", inside(lambda fun, *_: around_tracing(pjit.fun_name(fun)))),
        (mlir, "lower_jaxpr_to_module", inside(lambda name, *_: around_lowering(name))),
    ]


def staying_alone_hook() -> Hook:
    """Skips `jax.distributed.initialize`, which would wait for a job or join a real one."""
    return distributed.State, "initialize", lambda _: lambda *args, **kwargs: None


def keep_to_cpus(count: int, aliases: Container[str]) -> None:
    """For the rest of the process, JAX has `count` CPU devices and no others, whatever it is told.

    A backend that is asked for by one of `aliases`, as in `pmap(f, backend="gpu")`, is the CPU.
    """
    fixed = {"jax_platforms": "cpu", "jax_platform_name": "", "jax_num_cpu_devices": count}
    update: Callable[[str, Any], None] = jax.config.update
    get = xla_bridge._get_backend_uncached
    for name, value in fixed.items():
        update(name, value)
    jax.config.update = lambda name, val: update(name, fixed.get(name, val))  # type: ignore[method-assign]
    xla_bridge._get_backend_uncached = lambda name=None: get("cpu" if name in aliases else name)


def disguise_cpus(
    count: int, facts: Mapping[str, Any], applies: Callable[[Any, FrameType], bool]
) -> Callable[[Any], list[Any]]:
    """For the rest of the process, the CPU backend lists only its first `count` devices.

    Wherever `applies(owner, caller)`, their attributes and the backend's come from `facts`.
    Returns a function that still lists every device of a backend.
    """
    every_device: Callable[[Any], list[Any]] = xla_client.Client.devices

    def listed(backend: Any) -> list[Any]:
        return every_device(backend)[: count if backend.platform == "cpu" else None]

    def disguised(name: str, real: Any) -> property:
        def get(owner: Any) -> Any:
            if applies(owner, sys._getframe(1)):
                return facts[name]
            return real.__get__(owner) if real else owner.__getattr__(name)

        return property(get)

    client, device = xla_client.Client, xla_client.Device
    client.devices = client.local_devices = listed
    client.device_count = client.local_device_count = lambda backend: len(listed(backend))
    for owner, name in [(client, "platform"), *((device, name) for name in facts)]:
        setattr(owner, name, disguised(name, vars(owner).get(name)))
    return every_device
