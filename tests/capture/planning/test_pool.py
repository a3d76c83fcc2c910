"""What a run is given of a GPU, by JAX's own reading of the environment."""

import os

import jax
import pytest

import nnxprof
from nnxprof.capture.planning.pool import pool_on
from nnxprof.processing.hardware.targets import find_target
from support.plans import save_corpus_plan

H100 = find_target("H100")
NEW, OLD, FLAG = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "--xla_gpu_memory_fraction_policy",
)
DEFAULT = 1 if jax.__version_info__ >= (0, 12, 1) else 0.75


@pytest.fixture
def pool(monkeypatch):
    def under(variables, target=H100):
        for name in [name for name in os.environ if name.startswith("XLA_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return pool_on(target)

    return under


@pytest.mark.parametrize(
    ("variables", "fraction", "set_by"),
    [
        ({}, DEFAULT, None),
        ({NEW: ""}, DEFAULT, None),
        ({NEW: ".5"}, 0.5, NEW),
        ({OLD: "9e-1"}, 0.9, OLD),
        ({OLD: "1e-5"}, 1e-5, OLD),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75, None),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, 0.75, None),
        ({"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers_in_default_space"}, 0.75, None),
        ({"XLA_FLAGS": "--xla_gpu_enable_allocator_spatial_partitioning=False"}, 0.75, None),
        ({"XLA_FLAGS": f"--a=b {FLAG}=0.5-0.85", NEW: "0.3"}, 0.85, FLAG),
        ({"XLA_FLAGS": f"{FLAG}='0.5+'"}, 1, FLAG),
        ({"XLA_FLAGS": f"{FLAG}=0.5+", "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}, 0.5, FLAG),
    ],
)
def test_the_limit_is_that_of_the_installed_release(pool, variables, fraction, set_by):
    found = pool(variables)

    assert (found.limit_bytes, found.set_by) == (int(fraction * H100.memory_bytes), set_by)
    assert found.usable_bytes == min(found.limit_bytes, H100.memory_bytes - 2**29)


def test_without_a_pool_the_compiler_is_told_no_limit(pool):
    found = pool({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", NEW: "0.1"})

    assert (found.limit_bytes, found.usable_bytes) == (0, H100.memory_bytes - 2**29)


def test_a_tpu_heeds_none_of_it(pool):
    assert pool({NEW: "half"}, find_target("v5e-4")).usable_bytes == int(15.75 * 2**30)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({NEW: "0.5", OLD: "0.5"}, "Remove the latter"),
        ({NEW: "half"}, "'half'"),
        ({OLD: "0"}, f"{OLD} is '0.0'"),
        ({NEW: "90"}, "such as 0.9"),
        ({OLD: "half"}, f"Correct {OLD}"),
        ({NEW: "nan"}, "such as 0.9"),
        ({"XLA_FLAGS": f"{FLAG}=0.9-0.5"}, f"{FLAG} is '0.9-0.5'"),
    ],
)
def test_a_setting_that_no_run_could_have_is_refused(pool, variables, said):
    with pytest.raises(nnxprof.NnxprofError, match=said):
        pool(variables)


@pytest.mark.parametrize(
    ("fraction", "set_by", "said"),
    [
        (0.75, None, f"79.1 GiB. `{NEW}=0.95` raises that to 75.1 GiB.\n"),
        (0.5, OLD, f"79.1 GiB, under `{OLD}`. `{OLD}=0.95` raises that"),
        (0.99, None, "JAX may take 99% of each device's 79.1 GiB.\n"),
    ],
)
def test_a_plan_names_the_users_spelling_and_only_what_would_help(fraction, set_by, said, tmp_path):
    usable = int(fraction * H100.memory_bytes)
    save_corpus_plan("h100-cublas.decode", tmp_path, usable_bytes=usable, usable_set_by=set_by)

    assert said in str(nnxprof.load(tmp_path))
