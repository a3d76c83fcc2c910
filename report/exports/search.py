"""The candidates of a search: their order, their names, and their table as text or as HTML."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from enum import Enum
from html import escape
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from nnxprof.processing.base import units
from nnxprof.processing.base.text import listed, printable, shortened
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.summary import throughput
from nnxprof.report.terminal.lines import Cells, Text, table
from nnxprof.report.wording.plans import fit, verdict

_WIDTH, _HEIGHT, _LEFT, _BELOW, _MARGIN = 560, 300, 64, 40, 16
_TICKS = 4
_FITS, _TOO_LARGE = "#2a78d6", "#d03b3b"

_WIDEST_VALUE, _WIDEST_ERROR, _LONGEST_NAME = 40, 200, 120
_PLAIN = (Number, str, Enum, type, FunctionType, np.bool_, np.dtype)


class Outcome(NamedTuple):
    settings: Mapping[str, Any]
    selected: Selected | None
    error: str | None

    @property
    def plan(self) -> Plan | None:
        return self.selected.profile.plan if self.selected else None

    @property
    def step_ms(self) -> float:
        step = self.selected and mean_step(self.selected)
        return step.wall_ms if step else 0.0

    def rate(self, unit: str) -> float | None:
        """Return the "tokens", "examples" or "steps" per second."""
        if unit == "steps" or not self.selected:
            return 1e3 / self.step_ms if self.step_ms else None
        found = throughput(self.selected)
        return found.tokens_per_s if unit == "tokens" else found.examples_per_s

    @property
    def devices(self) -> int:
        """The target's number of devices. Devices that a plan leaves idle cost money too."""
        return self.plan.devices if self.plan else 0

    def brief(self) -> str:
        if self.plan:
            return f"{fit(self.plan)}, {units.duration(self.step_ms)}"
        return textwrap.shorten((self.error or "").strip().partition("\n")[0], _WIDEST_ERROR)


def common_unit(outcomes: Sequence[Outcome]) -> str:
    """Return "tokens" or "examples" if every plan counted them, and otherwise "steps"."""
    planned = [x for x in outcomes if x.plan]
    counted = (x for x in ("tokens", "examples") if planned and all(y.rate(x) for y in planned))
    return next(counted, "steps")


def ranked(outcomes: Sequence[Outcome]) -> list[int]:
    """Return the outcomes' positions, best first: by throughput per device, then by nearest fit."""
    unit = common_unit(outcomes)

    def rank(number: int) -> tuple[int, float]:
        if not (plan := outcomes[number].plan):
            return 2, 0
        rate = (outcomes[number].rate(unit) or 0) / outcomes[number].devices
        return (0, -rate) if plan.fits else (1, -plan.headroom_bytes)

    return sorted(range(len(outcomes)), key=rank)


def _differ_in_devices(outcomes: Sequence[Outcome]) -> bool:
    return len({x.devices for x in outcomes if x.plan}) > 1


def label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_text(value)}" for name, value in settings.items())


def folder_names(candidates: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a unique folder name for each candidate's settings, such as `batch=16,tp=2`.

    A config may hold secrets, so it goes by its class and its place among the values that were
    tried, as in `config=Config_2`.
    """

    def shown(setting: str, value: Any) -> str:
        if _is_plain(value):
            return _text(value)
        tried = list(dict.fromkeys(id(each[setting]) for each in candidates))
        return f"{type(value).__name__}_{tried.index(id(value)) + 1}"

    names: list[str] = []
    for settings in candidates:
        name = ",".join(f"{setting}={shown(setting, x)}" for setting, x in settings.items())
        name = re.sub(r"[^\w=,.+-]+", "_", name.replace(", ", ","))
        name = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
        names.append(f"{name}~{len(names) + 1}" if name in names else name)
    return names


def _is_plain(value: Any) -> bool:
    """Whether a value may appear in a folder's name, because it has no contents to give away."""
    if type(value) in (tuple, list):
        return all(isinstance(x, Number) or x is None for x in value)
    return value is None or isinstance(value, _PLAIN)


def search_cells(outcomes: Sequence[Outcome]) -> Cells:
    unit, names = common_unit(outcomes), list(outcomes[0].settings if outcomes else ())
    rows, each = [], [f"{unit}/s/device"] * _differ_in_devices(outcomes)
    for outcome in outcomes:
        figures, note = ["-"] * (4 + len(each)), outcome.brief()
        if outcome.selected and (plan := outcome.plan):
            figures = [
                *(units.count((outcome.rate(unit) or 0) / outcome.devices) for _ in each),
                units.count(outcome.rate(unit)),
                units.figure(outcome.step_ms),
                units.percent(throughput(outcome.selected).mfu),
                units.size(plan.needed_bytes),
            ]
            added = listed([f"{path} {policy}" for path, policy in plan.added_remat.items()], 2)
            note = verdict(plan) + (f"; remat: {added}" if added else "")
        rows.append((*map(_text, outcome.settings.values()), *figures, note))
    titles = [*names, *each, f"{unit}/s", "step ms", "MFU", "memory", ""]
    return titles, rows, {len(titles) - 1}


def search_heading(outcomes: Sequence[Outcome], unfinished: int) -> str:
    fitting = [x for x in outcomes if x.plan and x.plan.fits]
    measure = " for each device" * _differ_in_devices(outcomes)
    best = f"The best{measure} is {label(fitting[0].settings)}." if fitting else ""
    left = f"Stopped with {unfinished:,} left." if unfinished else ""
    count = f"Predicted: {len(fitting):,} of {units.plural(len(outcomes), 'candidate')} fit."
    return printable(" ".join(filter(None, (count, best, left))))


def search_lines(outcomes: Sequence[Outcome], unfinished: int) -> list[Text]:
    body = [Text(), *table(*search_cells(outcomes))] if outcomes else []
    return [Text(search_heading(outcomes, unfinished), "bold"), *body]


def _text(value: Any) -> str:
    return shortened(str(getattr(value, "__name__", value)), _WIDEST_VALUE)


def search_html(outcomes: Sequence[Outcome], unfinished: int) -> str:
    """For a notebook: the table, and a plot of throughput against memory."""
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
