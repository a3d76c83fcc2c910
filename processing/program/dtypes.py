"""The short names of dtypes, such as `bf16` and `f8e4m3fn`."""

import re
from functools import cache

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


@cache
def short_name(dtype: str) -> str:
    """As a jaxpr writes it, from NumPy's name (`int32`, `bool`) or HLO's (`s32`, `pred`)."""
    for long, short in _PREFIXES.items():
        if dtype.startswith(long):
            return short + dtype.removeprefix(long).replace("_", "")
    return "bool" if dtype == "pred" else re.sub(r"^s(?=\d)", "i", dtype)


@cache
def bits(dtype: str) -> int:
    """Of one element, by its short name."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8 * (dtype in ("bool", "pred"))
