"""Text that is safe to print, and tables of it."""

import unicodedata
from collections.abc import Container, Iterable, Sequence

from rich.cells import cell_len

_BIDIRECTIONAL = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal spelled out as escapes."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _BIDIRECTIONAL
        else char
        for char in text
    )


def listed(names: Sequence[str], most: int) -> str:
    """`a, b and 1,200 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shortened(text: str, width: int) -> str:
    """Cut the middle out of a text that is too long, since both ends of a path matter."""
    kept = max(width - 1, 2)
    return text if len(text) <= width else f"{text[: kept // 3]}…{text[kept // 3 - kept :]}"


def aligned(rows: Iterable[Sequence[str]], left: Container[int]) -> list[str]:
    """A line for each row. The columns in `left` are flush left, and the others flush right.

    Nothing is wrapped or cut. Rich's own tables take seconds at our sizes.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column in left else gap + cell

    return ["  ".join(padded(*pair) for pair in enumerate(row)).rstrip() for row in cells]
