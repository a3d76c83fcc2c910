"""How nnxprof says that something is wrong."""

from dataclasses import dataclass


class NnxprofError(Exception):
    """Bad input or usage. The message names the cause and the next step."""


@dataclass(frozen=True)
class Notice:
    """A warning about a result. `code` is for programs, and never changes once released."""

    code: str
    message: str
