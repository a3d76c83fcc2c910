"""Folding, grouping and sorting, and that every output has the same figures."""

import csv
import io
import json
import random
import re
from argparse import Namespace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nnxprof
from nnxprof._cli import main
from nnxprof.processing.base.units import duration, figure
from nnxprof.report.dashboard.views import answer
from nnxprof.report.exports.search import folder_names
from support import corpus, simulation
from support.dashboard import stack_trace
from support.layers import Layer, X, linear
from support.traces import host_event, op, profile_of, save, step, tpu_trace


def test_equal_layers_fold_into_one_row_unless_they_are_asked_for():
    profile = profile_of(stack_trace(steps=1, devices=1))

    rows = {row["path"]: (row["members"], row["total_ms"]) for row in profile.table()}

    assert rows == {
        "Net": (1, 19),
        "Net/layers.*": (4, 16),
        "Net/layers.*/up": (4, 12),
        "Net/layers.*/down": (4, 4),
        "Net/head": (1, 3),
    }
    assert "layers.* (Layer) ×4" in str(profile)
    assert [row["path"] for row in profile.table(fold=False)] == list(profile.modules)


def test_classes_are_sorted_and_cut_alike_in_python_csv_json_and_text(tmp_path, capsys):
    save(stack_trace(steps=1, devices=1), tmp_path)

    def output(kind):
        flags = ["--by", "class", "--sort", "total", "--top", "2", "--format", kind]
        assert main(["report", str(tmp_path), *flags]) == 0
        return capsys.readouterr().out

    table = nnxprof.load(tmp_path).table(by="class", sort="total", top=2)

    for rows in (
        table,
        json.loads(output("json"))["table"],
        csv.DictReader(io.StringIO(output("csv"))),
    ):
        assert [(x["path"], float(x["total_ms"])) for x in rows] == [("Net", 19), ("Linear", 19)]
    assert repr(table) in output("text")


@pytest.mark.parametrize(
    "wrong", [{"by": "layer"}, {"sort": "speed"}, {"top": 0}, {"by": "source", "sort": "flops"}]
)
def test_a_wrong_layout_is_refused_with_the_choices(wrong):
    with pytest.raises(nnxprof.NnxprofError, match=r"Choose|Give"):
        profile_of(stack_trace()).table(**wrong)


class Backwards(nnx.Module):
    """Neither the alphabet nor the ops' order gives the order of its calls."""

    def __init__(self):
        self.a, self.b, self.c = Layer(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), linear()

    def __call__(self, x):
        return self.a(self.b(self.c(x)))


def test_rows_come_in_call_order(tmp_path):
    model = Backwards()
    with nnxprof.trace(tmp_path) as recording:
        nnx.jit(lambda model, x: model(x))(model, X[:1])

    children = [path for path in recording.profile.modules if path.count("/") == 1]

    assert children == ["Backwards/c", "Backwards/b", "Backwards/a"]


def rope(x):
    return jnp.sin(x @ x.T) @ x


class Rotating(nnx.Module):
    def __call__(self, x):
        return rope(x)


def squared_error(y):
    return ((y.T @ y) ** 2).sum()


@pytest.mark.parametrize("by", ["function", "source"])
def test_functions_and_lines_split_each_self_time(tmp_path, by):
    with nnxprof.trace(tmp_path) as recording:
        jax.block_until_ready(nnx.jit(lambda model, x: squared_error(model(x)))(Rotating(), X))
    profile = recording.profile

    parts = profile.table(by=by)

    for path, row in profile.modules.items():
        assert sum(x["self_ms"] for x in parts if x["path"] == path) == pytest.approx(row.self_ms)
    for path, function in (("Rotating", rope), ("[outside modules]/squared_error", squared_error)):
        line = f"test_layouts.py:{function.__code__.co_firstlineno + 1}"
        named = {x[by] for x in parts if x["path"] == path} - {"[added by XLA]"}
        assert named == {function.__name__ if by == "function" else line}


def two_programs():
    """Three steps of training and evaluation, on two devices, which the user numbers from 1000."""
    ops, marks = [], []
    for run in range(3):
        marks += step(1000 + run, 20 * run, 19)
        for device in range(2):
            at, where = 20 * run + device, {"run": run, "device": device}
            ops += [
                op("add.1", "jvp(Net)/a", at, 2 + run, **where),
                op("add.2", "transpose(jvp(Net))/a", at + 5, 3, **where),
                op("add.3", "[optimizer]", at + 8, 1, **where),
                op("add.1", "Net/b", at + 12, 4, program="eval", **where),
            ]
    return tpu_trace(*ops, host=[*marks, host_event("load", 18, 2)])


@pytest.mark.parametrize("source", ["built", "h100", "v6e"])
def test_the_tab_the_json_and_the_text_agree_under_any_selection(source, tmp_path):
    if source == "built":
        whole = profile_of(two_programs(), two_programs())
    else:
        name = next(x for x in corpus.NAMES if x.startswith(source) and x.endswith("fsdp"))
        whole = profile_of(simulation.trace_of(corpus.read(name)), folder=tmp_path)
    facts, chance = json.loads(answer("overview", whole._capture, {})), random.Random(0)

    for _ in range(25):
        keys = [key for key in ("program", "phase", "device") if chance.random() < 0.4]
        chosen = {key: chance.choice(facts[f"{key}s"]) for key in keys}
        if chance.random() < 0.4:
            chosen["step"] = chance.randrange(whole.select(program=chosen.get("program")).steps)
        part = whole.select(**chosen)
        tab = json.loads(answer("modules", whole._capture, {k: str(x) for k, x in chosen.items()}))
        data, each = part.to_dict(), max(part.steps, 1) * max(part.devices, 1)

        assert [tab[key] for key in ("steps", "devices", "hosts", "findings")] == [
            data[key] for key in ("steps", "devices", "hosts", "findings")
        ]
        assert {x["id"]: x["total_ms"] * each for x in tab["rows"]} == pytest.approx(
            {x["path"]: x["total_ms"] for x in data["modules"]}
        )
        if not part.busy_ms:
            continue
        assert f"step {duration(tab['step']['wall_ms'])}" in str(part)
        lines = repr(part.table(fold=False)).splitlines()[1:]
        timed = [x for x in tab["rows"] if x["total_ms"] or not x["id"].startswith("[")]
        for row, line in zip(timed, lines, strict=True):
            assert re.search(rf"{re.escape(row['name'])}.* ~?{figure(row['total_ms'])} ", line)


def test_a_phase_has_no_idle_time_and_a_program_has_its_share():
    capture = profile_of(two_programs())._capture

    whole, phase, program = (
        json.loads(answer("modules", capture, query))
        for query in ({}, {"phase": "optimizer"}, {"program": "eval"})
    )

    assert (whole["step"]["busy_ms"], phase["step"]["idle_ms"]) == (11, 0)
    assert program["program_share"] == pytest.approx(12 / 33)


def test_a_saved_search_is_named_by_its_settings_and_by_nothing_inside_a_config():
    configs = [Namespace(api_key="SECRET"), {"token": "SECRET"}, ("SECRET", 2), Path("SECRET")]
    plain = {"mesh": (2, 4), "remat": "dots", "dtype": np.float32}

    names = folder_names([{"config": x, **plain} for x in configs])

    assert names == [
        f"config={name},mesh=_2,4_,remat=dots,dtype=float32"
        for name in ("Namespace_1", "dict_2", "tuple_3", "PosixPath_4")
    ]
