"""The dashboard as one HTML file, with the answers to its requests inside it."""

import base64
import gzip
import hashlib
import html
import itertools
import json
import os
from collections.abc import Iterator
from importlib import resources

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import NO_PROGRAM, Profile
from nnxprof.processing.profile.ops import whole_ops
from nnxprof.processing.profile.selected import EVERYTHING, Selection, selection_names
from nnxprof.report.dashboard.views import answer
from nnxprof.report.dashboard.views.modules import Modules
from nnxprof.report.dashboard.views.shared import Listing, Overview, Query

# Answers go in, most useful first, until they fill this much.
_BUDGET_BYTES = 4_000_000
# The details of a module or an op take a pass over all ops. This bounds their number × ops.
_BUDGET_OPS = 2_000_000
_FEWEST_DETAILED = 30  # The fewest modules, and the fewest ops, that get details.
_MOST_CHOICES = 32  # The most values of one filter that get answers.
# The views that must read the capture's files again for a filter, and for how many of its values.
_REREAD = {"program": ("graph", "memory"), "host": ("timeline", "graph", "memory")}
_MOST_REREAD = 4
# To list the ops of one step, the capture is read again. This bounds steps × ops, to about 3 s.
_BUDGET_REREAD_OPS = 12_000
_EVENTS_AS_ONE_OP = 200  # So many take as long to read.
_PANEL = ("details", "ir", "origins")
# There is no server to ask for more, so a file's timeline is many screens wide.
_TIMELINE_PIXELS = 100_000

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>{title} · nnxprof</title>
<body>
<noscript>This report needs JavaScript.</noscript>
<script id="nnxprof-data" type="application/json">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


class Page(str):
    """A whole HTML document. A notebook shows it in a frame."""

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 760px; border: 1px solid #8884"
        frame = f'<iframe title="nnxprof" sandbox="allow-scripts" style="{style}"'
        return f'{frame} srcdoc="{html.escape(self)}"></iframe>'

    def __repr__(self) -> str:  # A notebook stores this beside the frame.
        return f"<nnxprof report: {len(self):,} characters of HTML>"


def bundle() -> str:
    """The frontend's script."""
    return (resources.files("nnxprof.report") / "static" / "index.js").read_text("utf-8")


def to_html(capture: Capture, selection: Selection = EVERYTHING) -> Page:
    """The whole capture's dashboard, which opens with `selection` as its filters."""
    filters, title = selection_names(capture.profile, selection), _title(capture.profile)
    return _page([title], filters, _answers(capture, filters))


def comparison_html(baseline: Capture, capture: Capture, selection: Selection) -> Page:
    """The dashboard of `capture`, which opens on its comparison with `baseline`."""
    filters = selection_names(capture.profile, selection)
    titles = [_title(capture.profile), _title(baseline.profile)]
    if titles[0] == titles[1]:
        titles[1] += " (before)"
    programs = Overview(capture, {}).programs[:_MOST_REREAD]
    queries = [filters, {}, *({"program": name} for name in programs)]
    compared = [
        ("compare", {**query, "baseline": titles[1]}, _packed("compare", capture, query, baseline))
        for query in queries
    ]
    start = {**filters, "view": "compare", "baseline": titles[1]}
    return _page(titles, start, [*compared, *_answers(capture, filters)])


def _page(titles: list[str], start: Query, answers: list[tuple[str, Query, str]]) -> Page:
    listing = Listing(titles, plans=[], searches=[], outside_xprof=[], problems=[])._asdict()
    data = json.dumps({"listing": listing, "filters": start, "answers": answers})
    script = bundle()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _PAGE.format(
        policy=f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'",
        title=html.escape(titles[0]),
        # Without a "<", no name can end the element or open a comment.
        data=data.replace("<", r"\u003c"),
        script=script,
    )
    return Page(page.encode("ascii", "xmlcharrefreplace").decode())


def _title(profile: Profile) -> str:
    """Return only the run's and the capture's names. The page is shared, so it hides the path."""
    folders = os.path.dirname(profile.hosts[0].file).replace(os.sep, "/").split("/")
    if folders[-3:-1] == ["plugins", "profile"]:
        return f"{folders[-4]}/{folders[-1]}"
    return folders[-1]


@without_cycle_collection()
def _answers(capture: Capture, filters: Query) -> list[tuple[str, Query, str]]:
    first_screen = [("overview", {}), ("modules", filters)]
    answers = [(name, query, _packed(name, capture, query)) for name, query in first_screen]
    room = _BUDGET_BYTES - sum(len(packed) for _, _, packed in answers)
    for name, query in _further_requests(capture, filters):
        if room < _BUDGET_BYTES / 50:
            break
        if len(packed := _packed(name, capture, query)) <= room:
            answers.append((name, query, packed))
            room -= len(packed)
    return answers


def _packed(name: str, capture: Capture, query: Query, baseline: Capture | None = None) -> str:
    if name == "timeline":
        query = {**query, "pixels": str(_TIMELINE_PIXELS)}
    try:
        text = answer(name, capture, query, baseline)
    except NnxprofError as error:
        text = json.dumps({"error": str(error)})
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _further_requests(capture: Capture, filters: Query) -> Iterator[tuple[str, Query]]:
    """What the browser may ask for after the first screen, most useful first."""
    if filters:
        yield "modules", {}
    yield from ((name, {}) for name in ("ops", "graph", "memory", "sharding", "timeline"))
    profile = capture.profile
    most = max(_FEWEST_DETAILED, _BUDGET_OPS // (len(profile.ops) + len(profile.modules) + 1))
    opened = (
        ("ir", {"op": op.name, "program": profile.programs[op.program].name})
        for op in whole_ops(capture.everything)[:most]
        if op.program != NO_PROGRAM
    )
    panels = ((name, {"path": path}) for path in _slowest(capture)[:most] for name in _PANEL)
    yield from itertools.islice(opened, _FEWEST_DETAILED)
    yield from itertools.islice(panels, len(_PANEL) * _FEWEST_DETAILED)

    size = len(profile.ops) + profile.op_times.executions.sum() / _EVENTS_AS_ONE_OP
    with_ops = max(_MOST_REREAD, _BUDGET_REREAD_OPS / (size + 1))
    is_sharded = any(program.collectives for program in profile.programs)
    facts = vars(Overview(capture, {})) | {"steps": capture.everything.steps.tolist()}
    for key in ("phase", "program", "host", "device", "step"):
        choices = list(map(str, facts[f"{key}s"]))
        wanted = [filters[key]] if key in filters else []
        wanted += choices[:_MOST_CHOICES] if len(choices) > 1 else []
        for rank, choice in enumerate(dict.fromkeys(wanted)):
            names = ["modules"]
            names += ["ops"] if rank < with_ops else []
            names += ["sharding"] if rank < with_ops or not is_sharded else []
            names += _REREAD.get(key, ()) if rank < _MOST_REREAD else ()
            yield from ((name, {key: choice}) for name in names)
    yield from panels
    yield from opened


def _slowest(capture: Capture) -> list[str]:
    """Return the modules' paths, slowest first. A fold's faster members come after all others."""
    view = Modules(capture, {})
    folded_away = {path for fold in view.folds for path in fold.members[1:]}
    rows = sorted(view.rows, key=lambda row: (row.id in folded_away, -row.module.value.total_ms))
    return [row.id for row in rows]
