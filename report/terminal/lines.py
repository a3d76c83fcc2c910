"""Lines for the terminal, with their styles. Names in them are never read as markup."""

import io
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import depth_of, name_of
from nnxprof.processing.base.text import aligned, printable
from nnxprof.processing.base.units import UNKNOWN

Cells = tuple[list[str], list[tuple[str, ...]], set[int]]  # The arguments of `table`.
_CSS = {"bold": "font-weight:bold", "green": "color:#2a9d4a", "red": "color:#d03b3b"}


class Text(NamedTuple):
    """A line of text. Its style is a name of Rich's, which is slow, so only terminals import it."""

    text: str = ""
    style: str = ""
    label: str = ""  # It goes before the text. If there is a label, only the label is styled.

    @property
    def plain(self) -> str:
        return self.label + self.text


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], left: set[int]) -> list[Text]:
    heading, *body = aligned([titles, *rows], left)
    return [Text(heading, "bold"), *map(Text, body)]


def cells_of(
    columns: Mapping[str, Sequence[str]], left: Container[str], always: int | None = None
) -> Cells:
    """Turn columns by title into cells. Empty columns after the first `always` are left out."""
    fixed = list(columns)[:always]
    titles = [x for x in columns if x in fixed or set(columns[x]) - {"", UNKNOWN}]
    rows = list(zip(*(columns[title] for title in titles), strict=True))
    return titles, rows, {number for number, title in enumerate(titles) if title in left}


def warning_lines(warnings: Iterable[Notice]) -> Iterator[Text]:
    for notice in warnings:
        yield Text()
        yield Text(printable(notice.message), "yellow", "Warning: ")


def indented(path: str) -> str:
    """Return a module's name, indented by its depth."""
    return "  " * depth_of(path) + name_of(path)


def plain(lines: Sequence[Text]) -> str:
    return "\n".join(line.plain for line in lines)


def as_html(lines: Sequence[Text]) -> str:
    """Return the lines as HTML for a notebook."""
    import html

    def span(text: str, style: str) -> str:
        return f'<span style="{_CSS.get(style, "")}">{html.escape(text)}</span>'

    rows = (span(x.label, x.style) + span(x.text, "" if x.label else x.style) for x in lines)
    return '<pre style="white-space:pre-wrap">' + "\n".join(rows) + "</pre>"


def styled(lines: Sequence[Text]) -> str:
    """Return the lines with the terminal's escape codes for bold and colour."""
    import rich.console
    import rich.text

    whole, file = rich.text.Text(), io.StringIO()
    for number, (text, style, label) in enumerate(lines):
        whole.append("\n" if number else "").append(label, style).append(
            text, "" if label else style
        )
    rich.console.Console(file=file, force_terminal=True, soft_wrap=True).print(whole, end="")
    return file.getvalue()
