"""The array helpers and their shortcuts, beside plain loops."""

import numpy as np
import pytest

from nnxprof.processing.base.intervals import Nesting, containing, share_equally
from nnxprof.processing.base.tables import Lookup, group, is_constant, split, total

seeded = pytest.mark.parametrize("seed", range(12))


def intervals(seed):
    """For even seeds they follow each other, as on one stream. Some have no length."""
    random = np.random.default_rng(seed)
    if seed % 2:
        starts = random.permutation(60)[:15]
        return starts, starts + random.integers(0, 12, 15)
    times = np.sort(random.integers(0, 60, 30))
    return times[::2], times[1::2]


@seeded
def test_each_instant_goes_to_the_interval_that_began_last(seed):
    starts, ends = intervals(seed)
    expected = {
        time: max(rows, key=lambda row: starts[row])
        for time in range(80)
        if (rows := [row for row in range(15) if starts[row] <= time < ends[row]])
    }
    nesting, times = Nesting(starts, ends), np.repeat(np.arange(80), 3)

    found = {t: row for row, *span in zip(*nesting.slices(), strict=True) for t in range(*span)}

    assert found == expected
    for each in (times, times[::-1], times[::40]):
        assert nesting.at(each).tolist() == [expected.get(time, -1) for time in each]


@seeded
def test_each_instant_is_shared_among_its_owners(seed):
    starts, ends = intervals(seed)
    owners, expected = np.arange(15) % 4, np.zeros(4)
    for time in range(80):
        running = np.unique(owners[(starts <= time) & (time < ends)])
        expected[running] += 1 / max(len(running), 1)

    assert total(owners, share_equally(owners, starts, ends), 4) == pytest.approx(expected)


@pytest.mark.parametrize("times", [np.arange(40), np.arange(40)[::-1], np.array([3, 9, 10, 30])])
def test_an_interval_contains_both_its_ends(times):
    expected = [0 if 3 <= time <= 9 else 1 if 20 <= time <= 30 else -1 for time in times]

    assert containing(np.array([3, 20]), np.array([9, 30]), times).tolist() == expected


@seeded
def test_groups_are_the_distinct_rows_in_order(seed):
    random = np.random.default_rng(seed)
    choices = random.integers(-(2 ** (5 * seed + 7)), 2 ** (5 * seed + 7), 6)
    in_runs = np.repeat(random.choice(choices, 10), 20)
    keys = in_runs, random.choice(choices, 200) if seed % 2 else np.repeat([7, -7], 100)
    rows = list(zip(*keys, strict=True))
    distinct = sorted(set(rows))

    members, groups = group(*keys)

    assert [rows[member] for member in members] == distinct
    assert [distinct[number] for number in groups] == rows
    assert [part.tolist() for part in split(*keys)] == [
        [at for at, row in enumerate(rows) if row == each] for each in distinct
    ]


@pytest.mark.parametrize("least", [-5, 0, 1, 2, 900, 10**12])
def test_a_lookup_has_only_its_own_keys(least):
    keys = np.array([least, least + 3, least - 1, least + 1, least + 4, -(2**63), 2**63 - 1])

    assert Lookup({least: 7, least + 3: 8})(keys).tolist() == [7, 8, -1, -1, -1, -1, -1]


def test_one_value_among_zeros_still_counts():
    values = np.append(np.zeros(99), 2.0)

    assert not is_constant(values)
    assert total(np.arange(100) % 2, values, 3).tolist() == [0, 2, 0]
    assert total(np.arange(99) % 2, values[:-1], 3).tolist() == [0, 0, 0]
