"""Each export, read by that format's own reader or schema."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import cmarkgfm
import jsonschema
import pytest
from hypothesis import example, given, strategies as st
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

import nnxprof
from nnxprof.report.exports import markdown
from support.traces import call, cpu_trace, op, save, step, tpu_trace

SPEEDSCOPE = Path(__file__).with_name("node_modules") / "speedscope/dist/release"
FORMATS = ["perfetto", "speedscope", "pprof", "markdown"]


def training(device=0):
    """Two steps of 10 ms, 20 ms apart."""
    return [
        op(name, scope, at=20 * run + at, ms=ms, run=run, device=device)
        for run in range(2)
        for name, scope, at, ms in [
            ("add.1", "jvp(Net)/mlp/up", 0, 1),
            ("add.2", "jvp(Net)/mlp/down", 1, 2),
            ("add.3", "jvp(Net)/head", 3, 3),
            ("add.4", "transpose(jvp(Net))/mlp/up", 6, 4),
        ]
    ]


@pytest.fixture
def export(nnxprof_command, tmp_path):
    """Writes a capture, by default of `training()`, in a format."""

    def run(form, *flags, traces=None, path=None):
        for number, trace in enumerate([] if path else traces or [tpu_trace(*training())]):
            save(trace, tmp_path, f"host{number}")
        file = tmp_path / f"out.{form}"
        arguments = ("report", path or tmp_path, "--format", form, "-o", file, "--no-cache")
        status, _, errors = nnxprof_command(*arguments, *flags)
        assert status == 0, errors
        return file

    return run


def perfetto_slices(file):
    """By "process/track": each slice's stack of names, category, start and end in ms."""
    trace = Trace.FromString(file.read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    names, open_, slices = {}, defaultdict(list), defaultdict(list)
    for packet in trace.packet:
        track, event, ms = packet.track_descriptor, packet.track_event, packet.timestamp / 1e6
        if packet.HasField("track_descriptor"):
            name = track.process.process_name or f"{names[track.parent_uuid]}/{track.name}"
            names[track.uuid] = name
            continue
        assert packet.HasField("timestamp")
        assert packet.trusted_packet_sequence_id
        stack = open_[event.track_uuid]
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stack.append((event, ms))
            continue
        assert event.type == TrackEvent.TYPE_SLICE_END
        path = "/".join(begun.name for begun, _ in stack)
        begun, start = stack.pop()
        assert [(x.name, x.string_value) for x in begun.debug_annotations] in ([("path", path)], [])
        slices[names[event.track_uuid]].append((path, *begun.categories, start, ms))
    assert not any(open_.values())
    return slices


def speedscope_times(file):
    """By profile, the self time of each stack."""
    if not SPEEDSCOPE.exists():
        pytest.skip("speedscope is not installed: run `npm ci --prefix tests/report/exports`")
    data = json.loads(file.read_text())
    jsonschema.validate(data, json.loads((SPEEDSCOPE / "file-format-schema.json").read_text()))
    times = {profile["name"]: defaultdict(float) for profile in data["profiles"]}
    for profile in data["profiles"]:
        for stack, ms in zip(profile["samples"], profile["weights"], strict=True):
            names = tuple(data["shared"]["frames"][frame]["name"] for frame in stack)
            times[profile["name"]][names] += ms
    return times


def pprof_top(file, *flags, unit="ms"):
    """Each function's own and whole value."""
    if not shutil.which("go"):
        pytest.skip("pprof is not installed: it comes with Go")
    command = ["go", "tool", "pprof", "-top", f"-unit={unit}", "-nodefraction=0", *flags, file]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = re.findall(r"^ *([\d.]+)\S* +\S+% +\S+% +([\d.]+)\S* +\S+% +(.*)$", done.stdout, re.M)
    return {name: (float(own), float(whole)) for own, whole, name in rows}


def rendered(source):
    """As GitHub's own parser reads it, with raw HTML let through."""
    unsafe = cmarkgfm.Options.CMARK_OPT_UNSAFE
    extensions = ["table", "autolink", "strikethrough", "tasklist"]
    html = cmarkgfm.markdown_to_html_with_extensions(source, unsafe, extensions)
    return ElementTree.fromstring(f"<body>{html}</body>")


def table_rows(table):
    titles, *rows = (["".join(cell.itertext()) for cell in row] for row in table.iter("tr"))
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_perfetto_nests_the_modules_of_a_step(export):
    (slices,) = perfetto_slices(export("perfetto", "--step", 1)).values()

    assert sorted(slices) == [
        ("Net", "backward", 26, 30),
        ("Net", "forward", 20, 26),
        ("Net/head", "forward", 23, 26),
        ("Net/mlp", "backward", 26, 30),
        ("Net/mlp", "forward", 20, 23),
        ("Net/mlp/down", "forward", 21, 23),
        ("Net/mlp/up", "backward", 26, 30),
        ("Net/mlp/up", "forward", 20, 21),
    ]


def test_perfetto_has_each_hosts_steps_and_devices(export):
    host = [*step(0, 0, 15), *call("step", 0), *step(1, 15, 15), *call("step", 19)]
    traces = [tpu_trace(*training(0), *training(1), host=host)] * 2
    tracks = perfetto_slices(export("perfetto", traces=traces))
    one = perfetto_slices(export("perfetto", "--host", 1, "--device", "TPU:1", traces=traces))

    assert len(tracks) == 2 * 3
    assert tracks["host0/Steps"] == [("train 0", "step", 0, 15), ("train 1", "step", 15, 30)]
    assert list(one) == ["host1/Steps", "host1/TPU:1 XLA Ops"]


def test_perfetto_keeps_to_a_phase_and_depth(export):
    (slices,) = perfetto_slices(export("perfetto", "--phase", "backward", "--depth", 0)).values()

    assert slices == [("Net", "backward", 6, 10), ("Net", "backward", 26, 30)]


def test_speedscope_has_the_step_and_each_phase(export):
    times = speedscope_times(export("speedscope"))

    assert list(times) == ["step", "forward", "backward"]
    assert times["step"] == {
        ("Net", "Net/mlp", "Net/mlp/up"): 5,
        ("Net", "Net/mlp", "Net/mlp/down"): 2,
        ("Net", "Net/head"): 3,
    }
    assert times["backward"] == {("Net", "Net/mlp", "Net/mlp/up"): 4}


def test_a_depth_folds_time_into_the_ancestor(export):
    times = speedscope_times(export("speedscope", "--depth", 1))

    assert times["step"] == {("Net", "Net/mlp"): 7, ("Net", "Net/head"): 3}


def test_pprof_has_time_and_flops_and_filters_by_phase(export):
    file = export("pprof")

    assert pprof_top(file) == {
        "Net": (0, 10),
        "Net/mlp": (0, 7),
        "Net/mlp/up": (5, 5),
        "Net/mlp/down": (2, 2),
        "Net/head": (3, 3),
    }
    assert pprof_top(file, "-tagfocus=phase=backward")["Net"] == (0, 4)
    assert pprof_top(file, "-sample_index=flops", unit="minimum")["Net"] == (0, 4000)


@pytest.mark.parametrize("name", ["cpu-jax0.4.38-linen", "amd-8gpu-conv", "tpu-v6e-offload"])
def test_every_export_of_a_real_trace_keeps_all_of_its_time(export, shared_traces, name):
    path = shared_traces / name
    profile = nnxprof.load(path)
    step_ms = profile.step.busy_ms
    slices = [x for track in perfetto_slices(export("perfetto", path=path)).values() for x in track]
    spans_ms = sum(
        end - start for row, _, start, end in slices if row in profile.modules and "/" not in row
    )

    assert sum(speedscope_times(export("speedscope", path=path))["step"].values()) == pytest.approx(
        step_ms
    )
    top = pprof_top(export("pprof", path=path), unit="ns")
    assert sum(own for own, _ in top.values()) == pytest.approx(step_ms * 1e6, rel=1e-3)
    assert spans_ms >= 0.99 * profile.op_ms


@pytest.mark.parametrize("form", FORMATS)
def test_a_trace_with_no_ops_exports(export, form):
    assert export(form, traces=[cpu_trace(host=call("step", 0))]).exists()


@pytest.mark.parametrize("name", ["pprof", "html"])
def test_ops_have_no_place_in_an_export(nnxprof_command, tmp_path, name):
    file = save(tpu_trace(*training()), tmp_path)

    status, _, errors = nnxprof_command("report", file, "--format", name, "--ops")

    assert (status, "text, json and csv" in errors) == (2, True)


def test_markdown_has_the_table(export):
    parts, table = rendered(export("markdown").read_text()).iter("table")

    assert table_rows(parts)[0]["the step"] == "ideal"
    assert [(row["module"], row["ms/step"], row["bwd"]) for row in table_rows(table)][:3] == [
        ("Net", "10.0", "4.00"),
        ("Net/mlp", "7.00", "4.00"),
        ("Net/mlp/up", "5.00", "4.00"),
    ]


def test_markdown_folds_a_long_table_away(export):
    ops = [op(f"add.{n}", f"Net/block{n // 10}/layer{n}", at=n) for n in range(40)]
    page = rendered(export("markdown", traces=[tpu_trace(*ops)]).read_text())

    assert len(table_rows(page.findall("table")[-1])) == 1 + 4
    assert len(table_rows(page.find("details/table"))) == 1 + 4 + 40


@pytest.mark.parametrize("name", ["<script>", "a|b", "`a``", "**a**", "=SUM", "a\\|b", "&lt"])
def test_a_modules_name_stays_text_in_markdown(export, name):
    trace = tpu_trace(op("add.1", f"Net/{name}", at=0))
    file = export("markdown", traces=[trace])
    page = rendered(file.read_text())

    assert [row["module"] for row in table_rows(page.findall("table")[-1])] == list(
        nnxprof.load(file.parent).modules
    )
    assert not list(page.iter("script"))


MARKUP = [*"\\`*_[]()<>&~|#!-+=@$:.1a ", "\n", "</b>", "www.a.io", "http://a.io", "&amp;", "12. "]


@given(st.lists(st.sampled_from(MARKUP), max_size=8).map("".join))
@example("@octocat fixes #12")
@example("12. a")
def test_any_text_reads_back_as_itself(words):
    page = rendered(markdown.text(words))

    assert {element.tag for element in page.iter()} <= {"body", "p", "code"}
    assert "".join(page.itertext()).strip() == words.strip().replace("\n", "\\n")


def test_markdown_mentions_nobody_and_links_no_issue():
    page = rendered(markdown.text("ask @octocat about #12"))

    assert [element.text for element in page.iter("code")] == ["@octocat", "#12"]
