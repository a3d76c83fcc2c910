import pytest
from hypothesis import given, settings, strategies as st

from nnxprof.processing.planning.largest import greatest_fitting


def search(headroom):
    tried = []
    return greatest_fitting(lambda n: tried.append(n) or headroom(n)), len(tried)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 2000), st.integers(10**5, 10**7), st.integers(0, 10**5), st.floats(0, 0.99))
def test_linear_and_quadratic_memory_take_at_most_six_trials(answer, each, squared, slack):
    def memory(n):
        return 10**9 + each * n + squared * n * n

    limit = memory(answer) + int(slack * (memory(answer + 1) - memory(answer)))
    found, trials = search(lambda n: limit - memory(n))

    assert found == answer
    assert trials <= 6


def test_a_compiler_that_saves_memory_near_its_limit_costs_one_more_trial():
    """The tutorial's model, in MiB, at 8 times these batches."""
    real = {1: 42579, 8: 30078, 24: 1337, 25: 1763, 26: -783}

    assert search(real.__getitem__) == (25, 5)


@pytest.mark.parametrize(
    "headroom",
    [
        lambda n: 1000 - n // 64 * 64,
        lambda n: max(1000 - 10 * n, 1) if n <= 1023 else -5000,
        lambda n: 5 - (n % 3) if n <= 1023 else -n,
    ],
)
def test_memory_that_follows_no_curve_is_still_searched_to_the_end(headroom):
    found, trials = search(headroom)

    assert found == 1023
    assert trials < 40
