import numpy as np
from hypothesis import given, strategies as st

from nnxprof.report.dashboard.views.tracks import Lane, peaks, stack


def lane(*spans):
    starts, ends, labels = np.array(spans, float).reshape(-1, 3).T
    return Lane(starts, ends, labels.astype(int))


def spans(lane):
    return list(zip(lane.start_ms, lane.end_ms, lane.label, strict=True))


def test_a_window_with_few_spans_is_exact():
    reduced = lane((0, 1, 7), (2, 5, 8), (6, 7, 9), (20, 21, 7)).reduce(3, 10, pixels=100)

    assert spans(reduced) == [(2, 5, 8), (6, 7, 9)]
    assert reduced.count.tolist() == [1, 1]


def test_a_crowd_takes_the_label_of_most_of_its_time_and_a_wide_span_stays_whole():
    crowd = lane((0, 0.1, 1), (0.2, 0.3, 1), (1, 3, 2), (3, 3.1, 1), (4, 90, 3))

    reduced = crowd.reduce(0, 100, pixels=4)

    assert spans(reduced) == [(0, 3.1, 2), (4, 90, 3)]
    assert reduced.count.tolist() == [4, 1]
    assert np.allclose(reduced.fill, [2.3 / 3.1, 1])


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 60)), max_size=80),
    st.integers(-50, 1000),
    st.integers(1, 3000),
    st.integers(1, 60),
)
def test_reducing_loses_no_span_and_is_bounded_by_the_pixels(pattern, start, length, pixels):
    edges = np.cumsum(np.array(pattern, float).ravel())
    whole = Lane(edges[::2], edges[1::2], np.arange(len(pattern)))
    inside = whole.take((whole.end_ms >= start) & (whole.start_ms <= start + length))

    reduced = whole.reduce(start, start + length, pixels)

    assert reduced.count.sum() == len(inside)
    assert len(reduced) <= pixels + 4
    assert (reduced.start_ms[1:] >= reduced.end_ms[:-1]).all()
    wide = inside.take(inside.end_ms - inside.start_ms > length / max(1, pixels // 2))
    assert set(spans(wide)) <= set(spans(reduced))


def test_nested_spans_stack_outermost_first():
    nested = lane((1, 2, 1), (0, 10, 0), (3, 6, 2), (4, 5, 3), (9, 12, 4))

    lanes = stack(nested.start_ms, nested.end_ms, nested.label, most=8)

    assert list(map(spans, lanes)) == [
        [(0, 10, 0), (10, 12, 4)],
        [(1, 2, 1), (3, 6, 2)],
        [(4, 5, 3)],
    ]


def test_a_reduced_series_keeps_its_spike():
    at_ms, values = np.arange(10_000.0), np.ones(10_000)
    values[4321] = 9

    rows = peaks(at_ms, values, 1000.5, 9000.5, cells=10)

    assert 4321 in rows
    assert (rows[0], rows[-1], len(rows)) == (1000, 9001, 12)
