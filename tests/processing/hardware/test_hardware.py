"""Peak rates, against the makers' figures."""

import pytest

from nnxprof.processing.hardware import chips
from support import corpus, simulation
from support.traces import profile_of


def facts(name=None, capability=(0, 0), cores=0, clock_hz=0.0, memory_bytes=0):
    return chips.GpuFacts(name, capability, cores, clock_hz, memory_bytes)


@pytest.mark.parametrize(
    ("chip", "tflops"),
    [
        (chips.nvidia(facts("NVIDIA H200")), {"16-bit": 989, "float32": 495, "float8": 1979}),
        (chips.nvidia(facts("NVIDIA B200")), {"16-bit": 2250, "float8": 4500}),
        (chips.nvidia(facts("NVIDIA GB200")), {"16-bit": 2500, "float32": 1250}),
        (chips.nvidia(facts("NVIDIA GB300")), {"16-bit": 2500, "float8": 5000}),
        (chips.amd(facts(None, (9, 4), 304)), {"16-bit": 1307, "float32": 654, "float8": 2615}),
        (chips.amd(facts(None, (9, 5), 256, 2.4e9)), {"16-bit": 2517, "float8": 5033}),
        (chips.tpu("TPU v6 Lite"), {"16-bit": 918, "float8": 918, "int8": 1836}),
        (chips.tpu("TPU7x"), {"16-bit": 2307 / 2, "float8": 4614 / 2}),
    ],
)
def test_a_chips_rate_depends_on_the_precision(chip, tflops):
    assert {key: chip.flops_per_s / 1e12 * chip.speedups[key] for key in tflops} == pytest.approx(
        tflops, rel=0.002
    )


def test_an_mi325x_is_told_from_an_mi300x_by_its_memory():
    both = [chips.amd(facts(None, (9, 4), 304, 0, size)) for size in (192e9, 256e9)]

    assert [chip.bytes_per_s for chip in both] == [5.3e12, 6.0e12]


def test_a_slice_or_an_unknown_gpu_has_the_rate_of_its_cores():
    sliced = chips.nvidia(facts("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), 14, 1.41e9))

    assert sliced.flops_per_s == pytest.approx(312e12 * 14 / 108, rel=0.002)
    assert chips.nvidia(facts("NVIDIA Next", (99, 0), 100, 1e9)).flops_per_s is None


def test_a_dense_expansion_raises_the_executed_rate_and_not_the_models():
    rows = profile_of(simulation.trace_of(corpus.read("h100-cublas.experts"))).modules
    row = rows["Transformer/blocks.0/mlp/up"]

    assert row.utilization == pytest.approx(row.flops_per_s / 989e12)
    assert row.model_utilization == pytest.approx(row.utilization / 8, rel=0.01)


@pytest.mark.parametrize(
    ("name", "capability", "cores", "tflops"),
    [
        ("NVIDIA A10G", (8, 6), 80, 70),
        ("NVIDIA L40", (8, 9), 142, 181),
        ("NVIDIA H20", (9, 0), 78, 148),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 165.2),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 76, None),
        ("NVIDIA GeForce RTX 3060", (8, 6), 28, None),
        ("NVIDIA GeForce GTX 1660", (7, 5), 22, None),
        (None, (9, 0), 78, None),
    ],
)
def test_a_cut_down_gpu_has_its_makers_rate_or_none(name, capability, cores, tflops):
    assert chips.nvidia(facts(name, capability, cores, 1.7e9)).flops_per_s == (
        tflops and tflops * 1e12
    )
