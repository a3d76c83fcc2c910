"""The pieces of GitHub's Markdown that reports use. Users' text stays text in all of them."""

import re
from collections.abc import Sequence

from nnxprof.processing.base.text import printable

# GitHub makes links, mentions, emoji and formulas of plain text even when it is escaped, and
# leaves only code alone.
_LINKED = re.compile(r"(?<!\S)(\S*(?:[@$]|#\d|://|www\.|:\w+:|\bGH-\d)\S*)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[\\`*\[\]<>&~|#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= |$)")


def text(words: str) -> str:
    """`words` on one line, with nothing in them read as markup."""
    return _escaped(words.strip())


def prose(message: str) -> str:
    """One of our messages, whose backticks mark code. A backtick in a name is harmless there."""
    pieces = re.split("`([^`]+)`", message.strip())
    return "".join(code(x) if number % 2 else _escaped(x) for number, x in enumerate(pieces))


def code(words: str) -> str:
    words = printable(words)
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    pad = " " if words.strip() and {words[0], words[-1]} & {"`", " "} else ""
    return f"{fence}{pad}{words}{pad}{fence}"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], left: set[int]) -> str:
    """The first column holds names, which are set as code."""
    lines = [
        map(_cell, titles),
        (":--" if number in left else "--:" for number in range(len(titles))),
        *([code(name).replace("|", r"\|"), *map(_cell, cells)] for name, *cells in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _escaped(words: str) -> str:
    pieces = _LINKED.split(printable(words))
    return "".join(
        code(piece) if number % 2 else _PUNCTUATION.sub(r"\\\g<0>", piece)
        for number, piece in enumerate(pieces)
    )


def _cell(figure: str) -> str:
    """Our own figures and words, in which only these two signs could be markup."""
    return re.sub("[~<]", r"\\\g<0>", figure)
