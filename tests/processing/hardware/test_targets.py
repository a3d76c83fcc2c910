import pytest

from nnxprof import NnxprofError
from nnxprof.processing.hardware.targets import find_target


@pytest.mark.parametrize(
    ("name", "found", "devices", "per_host"),
    [
        ("H100", "1xH100", 1, 1),
        (" 8 × h100\n", "8xH100", 8, 8),
        ("64xNVIDIA A100-80GB", "64xA100", 64, 8),
        ("72xGB200", "72xGB200", 72, 4),
        ("v5litepod-16", "v5e-16", 16, 4),
        ("TPU v6e-256", "v6e-256", 256, 4),
        ("v5p-8", "v5p-8", 4, 4),  # It counts cores, and a device has two.
        ("v5p:4x4x4", "v5p-128", 64, 4),
        ("v5p:4x4x12", "v5p:4x4x12", 192, 4),
        ("tpu7x-8", "tpu7x-8", 8, 8),
    ],
)
def test_hardware_goes_by_the_names_that_people_use(name, found, devices, per_host):
    target = find_target(name)

    assert (target.name, target.devices, target.devices_per_host) == (found, devices, per_host)
    assert find_target(target.name) == target


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("8xH10", "Did you mean '8xH100'"),
        ("H100x16", "Did you mean '16xH100'"),
        ("16xv6e", "Did you mean 'v6e-16'"),
        ("", "GPUs are A100"),
        ("0xH100", "Give 1 to 8"),
        ("12xH100", "whole hosts of 8"),
        ("v6e-12", "Choose from v6e-1, 4, 8, 16"),
        ("v5p:4x4", "or give a shape"),
        (8, "with a string"),
    ],
)
def test_an_unknown_name_gets_the_nearest_ones(name, said):
    with pytest.raises(NnxprofError, match=said):
        find_target(name)
