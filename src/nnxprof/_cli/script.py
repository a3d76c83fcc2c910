"""Runs the user's script in this process, as `python` would."""

import argparse
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

from nnxprof.processing.base.errors import NnxprofError

_replaced: list[ModuleType] = []  # Our own `__main__`, which is still running.


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def script_to_run(arguments: argparse.Namespace) -> Callable[[], object]:
    """Sets `sys.argv` and `sys.path` as Python would."""
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv:
        command = f"nnxprof {arguments.command}"
        raise NnxprofError(f"Nothing to run. Try `{command} train.py` or `{command} -m train`.")
    target, sys.argv = argv[0], list(argv)
    if arguments.is_module:
        sys.path.insert(0, os.getcwd())
        package = target.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise NnxprofError(f"No module named {target}. Run from the folder that holds it.")
        return lambda: _as_main(target)
    if not os.path.exists(target):
        raise NnxprofError(f"{target} does not exist. Give a Python script, or -m and a module.")
    if pkgutil.get_importer(target):  # A folder or a zip file with a __main__.py.
        sys.path.insert(0, os.path.abspath(target))
        return lambda: _as_main("__main__")
    sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
    return lambda: _run_script(os.path.abspath(target))


def _new_main() -> dict[str, Any]:
    """Install a new `__main__` for good, as threads and exit hooks may pickle its classes later."""
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _as_main(module: str) -> None:
    """Run a module as `-m` does. runpy's public functions would remove `__main__` afterwards."""
    _new_main()
    runpy._run_module_as_main(module, alter_argv=module != "__main__")  # type: ignore[attr-defined]


def _run_script(file: str) -> None:
    kind = SourcelessFileLoader if file.endswith(".pyc") else SourceFileLoader
    loader, namespace = kind("__main__", file), _new_main()
    namespace.update(__file__=file, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if file.endswith(".pyc") else None
    exec(code or compile(loader.get_data(file), file, "exec", dont_inherit=True), namespace)


def exit_status(program: Callable[[], object]) -> int:
    try:
        program()
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
