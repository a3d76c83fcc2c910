"""An opened capture goes back to its files for programs and events."""

import copy
import json
import pickle

import pytest

import nnxprof
from nnxprof.processing.xplane import space as files
from support.dashboard import SAVED
from support.outputs import Served
from support.traces import gpu_trace, op, save


def step_of(module, name="add.1"):
    return gpu_trace(op("parameter.0"), op(name, f"Net/{module}", at=0, reads=["parameter.0"]))


def modules_in(graph):
    return {node["path"] for node in graph["nodes"] if node["kind"] == "module"}


def test_the_tab_and_the_api_draw_the_model_though_the_optimizer_takes_longer(tmp_path):
    model = [op("parameter.0"), op("add.1", "Net/a", at=0, reads=["parameter.0"])]
    save(
        gpu_trace(*model, op("add.2", "[nnxprof.optimizer]", at=1, ms=9, program="update")),
        tmp_path,
    )

    in_tab = Served(tmp_path).get("/view", name="graph", capture=SAVED)

    assert in_tab["program"] == "jit_step"
    assert modules_in(in_tab) == {"Net/a"}
    assert modules_in(json.loads(nnxprof.load(tmp_path).graph().to_json())) == {"Net/a"}


@pytest.mark.parametrize("part", [{"host": 1}, {"device": 1}, {"host": 1, "program": "step"}])
def test_hosts_that_ran_different_programs_of_one_name_each_have_their_own(tmp_path, part):
    save(step_of("a"), tmp_path, "first")
    save(step_of("b", "multiply.1"), tmp_path, "second")
    profile = nnxprof.load(tmp_path)

    second = profile.select(**part)
    in_tab = Served(tmp_path).get("/view", name="graph", capture=SAVED, host="second")

    assert profile.programs == ["jit_step", "jit_step (2)"]
    assert ("%multiply.1" in second.ir(), "%add.1" in second.ir()) == (True, False)
    assert ("%multiply.1" in profile.ir(), "%add.1" in profile.ir()) == (True, True)
    assert "%multiply.1" not in profile.select(host=0).ir()
    assert modules_in(json.loads(second.graph().to_json())) == modules_in(in_tab) == {"Net/b"}


def test_hosts_that_ran_the_same_program_share_it_and_each_reads_its_own_file(tmp_path):
    first = save(step_of("a"), tmp_path, "first")
    save(step_of("a"), tmp_path, "second")
    profile = nnxprof.load(tmp_path)
    first.unlink()

    assert profile.programs == ["jit_step"]
    assert "%add.1" in profile.select(host=1).ir()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("detail", ["ir", "graph", "memory"])
def test_a_file_that_was_overwritten_since_it_was_loaded_is_an_error(tmp_path, detail, cached):
    save(step_of("a"), tmp_path)
    profile = [nnxprof.load(tmp_path) for _ in range(2)][cached]
    save(step_of("other"), tmp_path)

    with pytest.raises(nnxprof.NnxprofError, match=r"has changed since .* Load it again"):
        getattr(profile, detail)()
    assert "Net/other" in nnxprof.load(tmp_path).ir()


def test_ir_reads_the_file_once_however_many_programs_it_has(tmp_path, monkeypatch):
    save(gpu_trace(*(op("add.1", "Net/a", at=n, program=f"f{n}") for n in range(10))), tmp_path)
    profile, opened, open_space = nnxprof.load(tmp_path), [], files.open_space
    monkeypatch.setattr(files, "open_space", lambda file: opened.append(file) or open_space(file))

    assert profile.ir().count("// jit_f") == 10
    assert len(opened) == 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_profile_can_be_copied_and_pickled(tmp_path, copied):
    save(step_of("a"), tmp_path)
    profile = nnxprof.load(tmp_path)
    listing = profile.ir()

    assert copied(profile).ir() == listing
