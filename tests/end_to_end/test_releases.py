"""A program written against a release keeps working."""

from support.surface import ROOT, surface


def test_every_released_name_argument_flag_key_code_and_route_is_still_there():
    released = (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()

    assert len(released) > 1000
    assert sorted(set(released) - set(surface())) == []
