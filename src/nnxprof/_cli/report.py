"""Print a capture's time, FLOPs and memory by module, or write it in another format."""

import argparse
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from nnxprof._api.profile import load_capture
from nnxprof._cli.arguments import PATH_HELP, add_cache, add_output, warn, whole_number, write
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.layout import GROUPINGS, SORTS, Layout
from nnxprof.processing.profile.modules import module_stats
from nnxprof.processing.profile.programs import compilations
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import collectives
from nnxprof.report.data.encoding import json_data, to_csv
from nnxprof.report.data.profile import flat_rows, marked_rows, ops_data, report_data, summary_json
from nnxprof.report.terminal.heading import heading
from nnxprof.report.terminal.lines import Text, warning_lines
from nnxprof.report.terminal.lists import collective_lines, compilation_lines, ops_lines
from nnxprof.report.terminal.profile import report_lines

if TYPE_CHECKING:  # `concurrent.futures` imports all of `logging`.
    from concurrent.futures import Executor

_MOST_OPS = 30
_MOST_COLLECTIVES = 60
_MOST_COMPILATIONS = 40

_Render = Callable[[Capture, Selected, argparse.Namespace], str | bytes | Sequence[Text]]


def _text(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> Sequence[Text]:
    if arguments.ops is not None:
        return ops_lines(
            selected, arguments.ops or None, arguments.sort, arguments.top or _MOST_OPS
        )
    if arguments.collectives:
        return collective_lines(selected, _MOST_COLLECTIVES)
    if arguments.compilations:
        return compilation_lines(selected, _MOST_COMPILATIONS)
    if _layout(arguments).splits_rows:
        _, lines = _table(capture, selected.in_steps, arguments)
        warnings = warning_lines(capture.profile.warnings)
        return [*heading(selected), Text(), *lines, *warnings]
    return report_lines(selected, arguments.depth, _layout(arguments))


def _layout(arguments: argparse.Namespace) -> Layout:
    return Layout(
        arguments.by, arguments.sort, arguments.top, not arguments.no_fold, arguments.wide
    )


def _other_view(arguments: argparse.Namespace) -> str | None:
    """Return the flag that asks for a view other than the table of modules, if one was given."""
    given = (x for x in ("memory", "collectives", "compilations") if getattr(arguments, x))
    return "--ops" if arguments.ops is not None else next((f"--{x}" for x in given), None)


def _table(
    capture: Capture, selected: Selected, arguments: argparse.Namespace
) -> tuple[list[dict[str, Any]], list[Text]]:
    from nnxprof.report.tables import laid_out

    return laid_out(capture, selected, _layout(arguments), arguments.depth)


def _json(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str:
    report = report_data(selected, arguments.depth)
    if arguments.ops is not None:
        report["ops"] = ops_data(selected, arguments.ops or None, arguments.sort, arguments.top)
    elif not _layout(arguments).is_tree:
        report["table"], _ = _table(capture, selected, arguments)
    return json.dumps(report, indent=1)


def _csv(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str:
    profile = capture.profile
    if arguments.ops is not None:
        rows = ops_data(selected, arguments.ops or None, arguments.sort, arguments.top)
    elif arguments.collectives:
        found = json_data(collectives(selected))
        rows = [row | {"axes": row["axes"] and " ".join(row["axes"])} for row in found]
    elif arguments.compilations:
        rows = json_data(compilations(selected))
    elif not _layout(arguments).is_tree:
        rows, _ = _table(capture, selected, arguments)
    else:
        rows = flat_rows(module_stats(selected, arguments.depth))
    return to_csv(marked_rows(rows, profile))


def _memory(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str:
    from nnxprof.processing.loading.details import program_memory
    from nnxprof.report.data.programs import Memory, memory_rows
    from nnxprof.report.terminal.memory import memory_text

    if arguments.format not in ("text", "json", "csv"):
        raise NnxprofError(f"--memory has no {arguments.format} format. Choose text, json or csv.")
    peak, depth = program_memory(capture, selected), arguments.depth
    if arguments.format == "json":
        report = report_data(selected, depth)
        return json.dumps({**report, "memory": json_data(Memory(peak, depth))}, indent=1)
    if arguments.format == "csv":
        return to_csv(marked_rows(memory_rows(peak, depth), capture.profile))
    return memory_text(peak, depth)


def _html(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str:
    from nnxprof.report.dashboard.html import to_html

    _refuse_other_view(arguments)
    return to_html(capture, selected.selection)


def _summary(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str:
    _refuse_other_view(arguments)
    return summary_json(selected)


def _refuse_other_view(arguments: argparse.Namespace) -> None:
    if flag := _other_view(arguments):
        raise NnxprofError(f"{flag} goes with the formats text, json and csv. Choose one of them.")


def _export(capture: Capture, selected: Selected, arguments: argparse.Namespace) -> str | bytes:
    _refuse_other_view(arguments)
    module = importlib.import_module(f"nnxprof.report.exports.{arguments.format}")
    result: str | bytes = module.export(capture, selected, arguments.depth)
    return result


# Each format imports its own modules, since start-up is most of the time of a cached report.
FORMATS: dict[str, _Render] = {
    "text": _text,
    "json": _json,
    "summary": _summary,
    "csv": _csv,
    "html": _html,
    **dict.fromkeys(("markdown", "perfetto", "pprof", "speedscope"), _export),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    parser.add_argument("--format", choices=FORMATS, default="text")
    add_output(parser)
    parser.add_argument("--depth", type=whole_number, metavar="N", help="levels below each root")
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "--ops", nargs="?", const="", metavar="MODULE", help="list the ops, or those of one module"
    )
    view.add_argument("--memory", action="store_true", help="show who holds memory at the peak")
    view.add_argument(
        "--collectives", action="store_true", help="list what each module communicates"
    )
    view.add_argument(
        "--compilations", action="store_true", help="list what was compiled, for how long and why"
    )
    rows = parser.add_argument_group("the table's rows")
    rows.add_argument(
        "--by", choices=GROUPINGS, default="path", help="function and source split each self time"
    )
    rows.add_argument("--sort", choices=SORTS, metavar="COLUMN", help=", ".join(SORTS))
    rows.add_argument("--top", type=int, metavar="N", help="only the N largest")
    rows.add_argument("--no-fold", action="store_true", help="list equal layers one by one")
    rows.add_argument("--wide", action="store_true", help="show every column and every scope")
    part = parser.add_argument_group("a part of the capture")
    part.add_argument("--program", metavar="NAME", help="a jitted function, such as eval_step")
    part.add_argument("--step", type=int, metavar="N", help="from 0; -1 is the last")
    part.add_argument("--phase", choices=PHASES)
    part.add_argument("--host", help="a name or a number")
    part.add_argument("--device", help="a name such as GPU:0, or a number")
    peak = parser.add_argument_group("one device's peak rates, where the trace does not tell")
    peak.add_argument("--peak-flops", type=float, metavar="FLOPS", help="such as 312e12")
    peak.add_argument("--peak-bandwidth", type=float, metavar="BYTES", help="such as 2e12")
    reading = parser.add_argument_group("reading")
    reading.add_argument("--scheduler", metavar="ADDRESS", help="analyse hosts on a Dask cluster")
    add_cache(reading)


def run(arguments: argparse.Namespace) -> int:
    is_other_view = _other_view(arguments) is not None
    has_table = arguments.format in ("text", "json", "csv") and not is_other_view
    has_ops = arguments.format in ("text", "json", "csv") and arguments.ops is not None
    if not _layout(arguments).is_tree and not (has_table or (has_ops and arguments.by == "path")):
        raise NnxprofError(
            "--by arranges the table of modules, and --sort and --top also that of ops, as text, "
            "json or csv. "
            "Leave them out, or the other view or format."
        )
    with _cluster(arguments.scheduler) as executor:
        capture = load_capture(
            arguments.path,
            executor=executor,
            cache=not arguments.no_cache,
            peak_flops=arguments.peak_flops,
            peak_bandwidth=arguments.peak_bandwidth,
        )
    _show(capture, arguments)
    return 0


def show(capture: Capture, format: str, output: str | None) -> None:
    """Write a capture as `nnxprof report` would with only `--format` and `--output`."""
    add_arguments(parser := argparse.ArgumentParser())
    _show(capture, parser.parse_args([""], argparse.Namespace(format=format, output=output)))


def _show(capture: Capture, arguments: argparse.Namespace) -> None:
    parts = ("program", "step", "phase", "host", "device")
    selected = capture.everything.select(**{part: getattr(arguments, part) for part in parts})
    render = _memory if arguments.memory else FORMATS[arguments.format]
    write(render(capture, selected, arguments), arguments.output)
    is_table = arguments.format == "text" and not _other_view(arguments)
    if arguments.format not in ("json", "summary", "markdown") and not is_table:
        warn(capture.profile.warnings)  # These formats have no place for warnings.


@contextmanager
def _cluster(address: str | None) -> Iterator["Executor | None"]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise NnxprofError("--scheduler needs Dask: `pip install 'nnxprof[dask]'`.") from error
    try:
        client = Client(address, timeout=5, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NnxprofError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Check that one runs there."
        ) from error
    with client:
        yield client.get_executor(pure=False)  # A file may have changed since it was last read.
