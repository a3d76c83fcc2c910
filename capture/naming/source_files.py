"""The text of a user's file, for a plan that prints an edit to it."""

import ast
import dis
import io
import linecache
import os
import tokenize
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from types import CodeType

Span = tuple[int, int]  # In bytes of UTF-8, as Python counts columns.


class SourceFile:
    def __init__(self, path: str) -> None:
        linecache.checkcache(path)
        self.path, self._lines = path, linecache.getlines(path)
        self._starts = [0, *accumulate(len(line.encode()) for line in self._lines)]
        self.data = "".join(self._lines).encode()

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.data.decode())

    def call_at(self, running: CodeType, position: dis.Positions) -> ast.Call | None:
        """None if the file has changed since it was imported. A notebook's cell cannot change."""
        if os.path.exists(self.path) and running not in self._codes:
            return None
        calls = (x for x in ast.walk(self.tree) if isinstance(x, ast.Call))
        end = position.end_lineno, position.end_col_offset
        return next((x for x in calls if (x.end_lineno, x.end_col_offset) == end), None)

    def span_of(self, node: ast.expr | ast.keyword) -> Span:
        assert node.end_lineno
        assert node.end_col_offset
        start, end = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def statement_at(self, line: int) -> tuple[int, Span]:
        """The first line and the span of a statement, or of the heading of a compound one."""
        first = None
        for token in _tokens(self.data.decode()):
            if token.type == tokenize.NEWLINE:
                if first and token.start[0] >= line:
                    return first, (self._starts[first - 1], self._starts[token.start[0]])
                first = None
            elif token.string.strip() and token.type != tokenize.COMMENT:
                first = first or token.start[0]
        raise LookupError(line)

    def on_one_line(self, span: Span, text: str) -> str | None:
        """`text` without its comments and line breaks, if it means the same in place of `span`."""
        lines = text.strip().split("\n")
        for token in _tokens(text.strip()):
            if token.type == tokenize.COMMENT:
                lines[token.start[0] - 1] = token.line[: token.start[1]]
        joined = ""
        for line in filter(None, (x.removesuffix("\\").strip() for x in lines)):
            is_tight = not joined or joined.endswith(("(", "[", "{")) or line[0] in ")]}."
            joined += line if is_tight else f" {line}"
        indent = text.removesuffix(text.lstrip())
        is_same = self._meaning(span, f"{indent}{joined}\n") == self._meaning(span, text)
        return joined if is_same else None

    def _meaning(self, span: Span, text: str) -> str:
        before, after = self.data[: span[0]].decode(), self.data[span[1] :].decode()
        return ast.dump(ast.parse(before + text + after))

    @cached_property
    def _codes(self) -> list[CodeType]:
        codes = [compile(self.tree, self.path, "exec", dont_inherit=True)]
        for code in codes:  # It grows meanwhile.
            codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        return codes


def _tokens(text: str) -> Iterator[tokenize.TokenInfo]:
    return tokenize.generate_tokens(io.StringIO(text).readline)
