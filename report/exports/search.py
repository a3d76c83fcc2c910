"""A search as HTML for a notebook: its table, and a plot of throughput against memory."""

from collections.abc import Sequence
from html import escape

from nnxprof.processing.base import units
from nnxprof.report.terminal.search import Outcome, common_unit, label, search_cells, search_heading

_WIDTH, _HEIGHT, _LEFT, _BELOW, _MARGIN = 560, 300, 64, 40, 16
_TICKS = 4
_FITS, _TOO_LARGE = "#2a78d6", "#d03b3b"


def search_html(outcomes: Sequence[Outcome], unfinished: int) -> str:
    titles, rows, left = search_cells(outcomes)

    def line(cells: Sequence[str], tag: str) -> str:
        sides = ("left" if column in left else "right" for column in range(len(cells)))
        return "".join(
            f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )

    body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in rows)
    return (
        f"<p><b>{escape(search_heading(outcomes, unfinished))}</b></p>{_plot(outcomes)}"
        f"<table><thead><tr>{line(titles, 'th')}</tr></thead><tbody>{body}</tbody></table>"
    )


def _plot(outcomes: Sequence[Outcome]) -> str:
    unit = common_unit(outcomes)
    points = [(x, x.plan, rate) for x in outcomes if x.plan and (rate := x.rate(unit))]
    if not points:
        return ""
    limits = {plan.usable_bytes for _, plan, _ in points}
    most_bytes = 1.05 * max(*limits, *(plan.needed_bytes for _, plan, _ in points))
    most_rate, floor = 1.1 * max(rate for *_, rate in points), _HEIGHT - _BELOW

    def x_of(size: float) -> float:
        return _LEFT + size / most_bytes * (_WIDTH - _LEFT - 2 * _MARGIN)

    def y_of(rate: float) -> float:
        return floor - rate / most_rate * (floor - _MARGIN)

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    axes = f"M{_LEFT},{_MARGIN}V{floor}H{_WIDTH - _MARGIN}"
    marks = [
        f'<path d="{axes}" fill="none" stroke="currentColor"/>',
        text(_LEFT, _MARGIN - 4, f"{unit}/s"),
        text((_LEFT + _WIDTH) / 2, _HEIGHT - 4, "memory of one device"),
    ]
    for share in (tick / _TICKS for tick in range(_TICKS)):
        marks += [
            text(x_of(share * most_bytes), floor + 16, units.size(share * most_bytes)),
            text(_LEFT - 6, y_of(share * most_rate) + 4, units.count(share * most_rate), "end"),
        ]
    for limit in limits:
        path = f"M{x_of(limit):.0f},{_MARGIN}V{floor}"
        marks += [
            f'<path d="{path}" stroke="currentColor" stroke-dasharray="4"/>',
            text(x_of(limit) - 4, floor - 6, "limit", "end"),
        ]
    for outcome, plan, rate in points:
        paint = f'fill="{_FITS}"' if plan.fits else f'fill="transparent" stroke="{_TOO_LARGE}"'
        tip = escape(f"{label(outcome.settings)}: {outcome.brief()}")
        place = f'cx="{x_of(plan.needed_bytes):.1f}" cy="{y_of(rate):.1f}"'
        marks.append(f'<circle {place} r="5" {paint}><title>{tip}</title></circle>')
    return (
        f'<svg role="img" aria-label="Throughput against memory" width="{_WIDTH}" '
        f'height="{_HEIGHT}" font-size="11" fill="currentColor">{"".join(marks)}</svg>'
    )
