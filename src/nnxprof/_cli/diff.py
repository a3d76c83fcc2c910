"""Compare two captures module by module, and name the one behind a slowdown."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence

from nnxprof._api.profile import load_capture
from nnxprof._cli.arguments import PATH_HELP, add_cache, add_output, whole_number, write
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.comparison.compare import compare
from nnxprof.processing.comparison.model import LEAST_STEPS, ComparisonResult
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.data.comparison import comparison_data
from nnxprof.report.exports.markdown import comparison_markdown
from nnxprof.report.terminal.comparison import comparison_lines
from nnxprof.report.terminal.lines import Text

_FORMATS: dict[str, Callable[[ComparisonResult, int | None], str | Sequence[Text]]] = {
    "text": comparison_lines,
    "json": lambda comparison, depth: json.dumps(comparison_data(comparison, depth), indent=1),
    "markdown": comparison_markdown,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help=PATH_HELP)
    parser.add_argument("after", metavar="AFTER", help="the same, for the capture to judge")
    parser.add_argument("--format", choices=[*_FORMATS, "html"], default="text")
    add_output(parser)
    parser.add_argument("--depth", type=whole_number, metavar="N", help="levels below each root")
    parser.add_argument("--program", metavar="NAME", help="one jitted function, such as eval_step")
    parser.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if the step is slower by more than this, and beyond noise",
    )
    parser.add_argument(
        "--fail-memory-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if the peak memory grew by more than this",
    )
    add_cache(parser)


def run(arguments: argparse.Namespace) -> int:
    before, before_part = _load(arguments.before, arguments)
    after, after_part = _load(arguments.after, arguments)
    comparison = compare(before_part, after_part)
    if arguments.format == "html":
        from nnxprof.report.dashboard.html import comparison_html

        write(comparison_html(before, after, after_part.selection), arguments.output)
    else:
        write(_FORMATS[arguments.format](comparison, arguments.depth), arguments.output)
    failures = list(_failures(comparison, arguments.fail_above, arguments.fail_memory_above))
    for failure in failures:
        print(f"nnxprof: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _failures(
    comparison: ComparisonResult, time_limit: float | None, memory_limit: float | None
) -> Iterator[str]:
    """Yield the exceeded limits. A limit that cannot be checked raises, so that it cannot pass."""
    if (time_limit, memory_limit) == (None, None):
        return
    if not comparison.shares_modules:
        raise NnxprofError("The captures share no module. Give two captures of one model.")
    if comparison.stops_fitting:
        yield "the plan no longer fits."
    if time_limit is not None and not comparison.has_enough_steps:
        raise NnxprofError(
            f"--fail-above needs at least {LEAST_STEPS} steps in each capture, and these have "
            f"{comparison.before_steps} and {comparison.after_steps}. Record more steps."
        )
    if time_limit is not None and comparison.is_slower_by(time_limit):
        slower, counted = (comparison.step.ratio or 1) - 1, comparison.counted
        each = f" per {counted.unit[:-1]}" if counted and counted.scale != 1 else ""
        yield f"the typical step is {slower:.1%} slower{each}, and the limit is {time_limit:g}%."
    if memory_limit is not None:
        before, after = (comparison.total(f"{side}_peak_bytes") for side in ("before", "after"))
        if not before or not after:
            raise NnxprofError(
                "--fail-memory-above needs the memory of both captures, and one lacks it. "
                "Capture a jitted step, or plan it."
            )
        if (grown := after / before - 1) > memory_limit / 100:
            yield f"the peak memory grew by {grown:.1%}, and the limit is {memory_limit:g}%."


def _load(path: str, arguments: argparse.Namespace) -> tuple[Capture, Selected]:
    capture = load_capture(path, cache=not arguments.no_cache)
    try:
        return capture, capture.everything.select(program=arguments.program)
    except NnxprofError as error:
        raise NnxprofError(f"{path}: {error}") from None


def _percent(argument: str) -> float:
    try:
        percent = float(argument.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{argument!r} is not a percentage from 0, such as 10")
    return percent
