"""Lines for the terminal, with their styles. Names in them are never read as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from nnxprof.processing.errors import Notice
from nnxprof.processing.paths import depth_of, name_of
from nnxprof.processing.text import aligned, printable


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], left: set[int]) -> list[Text]:
    heading, *body = aligned([titles, *rows], left)
    return [Text(heading, "bold"), *map(Text, body)]


def warning_lines(warnings: Iterable[Notice]) -> Iterator[Text]:
    for notice in warnings:
        yield Text()
        yield Text.assemble(("Warning: ", "yellow"), printable(notice.message))


def indented(path: str) -> str:
    """A module's name, set in by its depth."""
    return "  " * depth_of(path) + name_of(path)


def plain(lines: Sequence[Text]) -> str:
    return "\n".join(line.plain for line in lines)


def styled(lines: Sequence[Text]) -> str:
    """With the terminal's escape codes for bold and colour."""
    text = io.StringIO()
    Console(file=text, force_terminal=True, soft_wrap=True).print(Text("\n").join(lines), end="")
    return text.getvalue()
