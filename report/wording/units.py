"""Numbers and names as people read them. An unknown value is a dash."""

UNKNOWN = "–"
ESTIMATED = "~"  # Before a figure that is mostly an estimate.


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
    if ms is None:
        return UNKNOWN
    if 0 < abs(ms) < 0.1:
        return f"{figure(ms * 1000)} µs"
    return f"{figure(ms / 1000)} s" if abs(ms) >= 10_000 else f"{figure(ms)} ms"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.1%}"


def count(value: float | None) -> str:
    """924k, 3.12G."""
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P", "E"))


def size(nbytes: float | None) -> str:
    """9.00 MiB."""
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(value: float | None, base: int, units: tuple[str, ...]) -> str:
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{figure(value) if power else round(value)}{units[power]}"
