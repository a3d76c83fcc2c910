"""The surface that the user docs show, as one fact a line. A later release must keep them all.

To pin a release:

    PYTHONPATH=tests python -m support.surface > tests/fixtures/surface.txt
"""

import argparse
import ast
import inspect
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import is_typeddict

import jax
from flax import nnx

import nnxprof
from nnxprof import _cli
from nnxprof.processing.findings.find import CHECKS
from support.dashboard import stack_trace
from support.folders import ROOT
from support.layers import Net, X
from support.outputs import COMMANDS, command_output
from support.traces import op, save, tpu_trace

_DUNDERS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
_DEEPEST = 4


def surface():
    with tempfile.TemporaryDirectory() as folder:
        logdirs = _captures(Path(folder))
        parts = (_names(), _results(*logdirs), _flags(), _keys(logdirs), _codes())
        return sorted({line for part in parts for line in part})


def _captures(folder):
    """Between them they fill every list: a real one, one with findings, one with warnings."""
    save(stack_trace(slow_ms=10), folder / "uneven")
    save(tpu_trace(op("add.1", at=0)), folder / "nameless")
    return [ROOT / "tests/fixtures/format-1", folder / "uneven", folder / "nameless"]


def _names():
    for module in (nnxprof, nnxprof.memory):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label
            # Users make the memory profilers themselves. Other classes are only returned.
            if inspect.isfunction(value) or (module is nnxprof.memory and not is_typeddict(value)):
                yield from _arguments(label, value)
            if inspect.isclass(value):
                yield from (f"{label} is a {base.__name__}" for base in value.__mro__[1:-1])
                yield from _members(label, value)


def _arguments(label, function):
    parameters = inspect.signature(function).parameters.values()
    required = [x.name for x in parameters if x.default is x.empty]
    yield f"{label} requires ({', '.join(required)})"
    for position, x in enumerate(parameters):
        default = "" if x.default is x.empty else f"={x.default!r}"
        if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD):
            yield f"{label} takes {x.name}{default} at {position}"
        if x.kind in (x.KEYWORD_ONLY, x.POSITIONAL_OR_KEYWORD):
            yield f"{label} takes {x.name}{default} by name"


def _members(label, cls):
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("nnxprof") else ():
            if not name.startswith("_") or name in _DUNDERS:
                yield f"{label}.{name}"
                if inspect.isfunction(member):
                    yield from _arguments(f"{label}.{name}", member)


def _results(real, uneven, nameless):
    """Objects go by how they are reached, since their classes may be renamed."""
    with nnxprof.trace(nameless.parent / "recorded") as recording:
        nnx.jit(lambda model, x: model(x))(Net(), X)
    info = nnxprof.inspect(
        lambda model, x: jax.lax.while_loop(lambda x: x[0, 0] > 9, model, x), Net(), X
    )
    profiler = nnxprof.memory.JAXMemoryProfiler()
    with profiler.profile_context("block") as snapshot:
        pass
    yield from _attributes("trace()", recording, _DEEPEST)
    for logdir in (real, uneven, nameless):
        yield from _attributes("load()", nnxprof.load(logdir, cache=False))
        yield from _attributes("diff()", nnxprof.diff(logdir, logdir))
    for label, source in (("load()", nnxprof.load(real, cache=False)), ("inspect()", info)):
        yield from _attributes(f"{label}.graph()", source.graph())
        yield from _attributes(f"{label}.memory()", source.memory())
    yield from _attributes("inspect()", info)
    yield from _attributes("profile_context()", snapshot)
    yield from _attributes("get_results()", profiler.get_results())
    yield from _json("get_results().function_profiles", profiler.get_results().function_profiles)
    yield from _json("get_profile_summaries()", _summaries(profiler))


def _summaries(profiler):
    nnxprof.memory.set_global_profiler(profiler)
    try:
        return nnxprof.memory.get_profile_summaries()
    finally:
        nnxprof.memory.clear_global_profiler()


def _attributes(label, value, depth=0):
    if hasattr(value, "_fields"):  # It can be unpacked, so it cannot grow.
        yield f"{label} is the tuple ({', '.join(value._fields)})"
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str):
        yield f"{label} is a {'mapping' if isinstance(value, Mapping) else 'sequence'}"
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _attributes(f"{label}[]", item, depth)
    elif type(value).__module__.startswith("nnxprof"):
        yield from _members(label, type(value))
        for name in (x for x in dir(value) if not x.startswith("_")):
            yield f"{label}.{name}"
            if depth < _DEEPEST:
                yield from _attributes(f"{label}.{name}", getattr(value, name), depth + 1)


def _flags():
    for command in _cli._COMMANDS:
        parser = _cli._parser([command])
        (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
        yield from (f"nnxprof {flag}" for x in parser._actions for flag in x.option_strings)
        actions = commands.choices[command]._actions
        yield f"nnxprof {command} requires {[x.dest for x in actions if x.required]}"
        for action in actions:
            for flag in action.option_strings or [action.dest]:
                label = f"nnxprof {command} {flag}"
                yield f"{label} nargs={action.nargs} default={action.default}"
                yield from (f"{label} {choice}" for choice in action.choices or ())


def _keys(logdirs):
    for logdir in logdirs:
        for command in COMMANDS:
            text = command_output(command, logdir).decode(errors="replace")
            if text.startswith("nnxprof:") or re.search("--(step|phase|device)", command):
                continue
            if command.endswith("json"):
                yield from _json(f"{command}: ", json.loads(text))
            elif command.endswith("csv"):
                columns = text.splitlines()[0].split(",")
                yield from (f"{command}: {name} at {at}" for at, name in enumerate(columns))


def _json(label, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{label}.{key}"
            yield from _json(f"{label}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _json(f"{label}[]", item)


def _codes():
    yield from (f"finding {code}" for check in CHECKS for code in check.codes)
    yield from (f"warning {code}" for code in warning_codes())


def warning_codes():
    """The first argument of each `Notice(...)` in the source."""
    for file in (x for folder in ("capture", "processing") for x in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        constants = {ast.unparse(x.targets[0]): x.value for x in nodes if isinstance(x, ast.Assign)}
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Notice" and node.args:
                code = constants.get(ast.unparse(node.args[0]), node.args[0])
                if isinstance(code, ast.Constant):
                    yield code.value


def documented(lines):
    """Those about a name that the user docs have."""
    pages = [ROOT / "README.md", *(x for x in ROOT.glob("docs/*.md") if x.stem != "architecture")]
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in pages)))
    about = r".*?([\w-]+)(\[\]|\(\))*(=.*| (is|requires|at|by|nargs=).*)?"
    names = ((line, re.fullmatch(about, line)) for line in lines)
    return [line for line, name in names if name and re.sub("_mb$", "_bytes", name[1]) in words]


if __name__ == "__main__":
    print("\n".join(documented(surface())))
