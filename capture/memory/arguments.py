"""Checks on what the user passes to a profiler."""

import numbers

from nnxprof.processing.base.errors import NnxprofError


class ArgumentError(NnxprofError, ValueError):
    """Also a ValueError, which is what code written for stormlog catches."""


def check_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
