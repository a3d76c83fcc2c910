"""Numbers and names as people read them. An unknown value is a dash.

The dashboard gets `UNITS` from here, through `frontend/generate.py`.
"""

UNKNOWN = "–"
ESTIMATED = "~"  # Before a figure that is mostly an estimate.

# For each quantity: the least value that takes a unit, the unit's size, and its suffix.
UNITS: dict[str, list[tuple[float, float, str]]] = {
    "duration": [(0, 1, " ms"), (1e-300, 1e-3, " µs"), (0.1, 1, " ms"), (10_000, 1000, " s")],
    "count": [(0, 1, ""), *((0.9995 * 1000**n, 1000**n, x) for n, x in enumerate("kMGTPE", 1))],
    "size": [
        (0, 1, " B"),
        *((999.5 * 1024 ** (n - 1), 1024**n, f" {x}iB") for n, x in enumerate("KMGTP", 1)),
    ],
}


def figure(value: float | None) -> str:
    """Three significant digits, or more before the point: 0.0123, 12.3, 1,234."""
    if value is None:
        return UNKNOWN
    size = abs(value)
    if 0 < size < 0.001:
        return "<0.001" if value > 0 else ">-0.001"
    decimals = (
        0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2 if size >= 0.9995 else 3
    )
    return f"{value:,.{decimals}f}"


def duration(ms: float | None) -> str:
    return _in_units(ms, "duration")


def percent(fraction: float | None) -> str:
    if fraction is None:
        return UNKNOWN
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def count(value: float | None) -> str:
    """924k, 3.12G."""
    return _in_units(value, "count")


def size(nbytes: float | None) -> str:
    """9.00 MiB."""
    return _in_units(nbytes, "size")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _in_units(value: float | None, quantity: str) -> str:
    if value is None:
        return UNKNOWN
    units = UNITS[quantity]
    _, unit, suffix = next((x for x in reversed(units) if abs(value) >= x[0]), units[0])
    # A count may be a mean or a ratio, such as 0.25 FLOPs for each byte.
    is_whole = unit == 1 and (quantity == "size" or (quantity == "count" and value % 1 == 0))
    return f"{round(value) if is_whole else figure(value / unit)}{suffix}"
