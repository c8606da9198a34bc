import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.monitoring.bottleneck import BottleneckEstimator, TimeShares


def paced(shares, window=24):
    pace = BottleneckEstimator(window)
    pace.note(10, shares)
    return pace


@pytest.mark.parametrize(
    ("shares", "workers", "cause", "wanted"),
    [
        (TimeShares(0.05, 0, 0.9), 4, "learner", 4),
        (TimeShares(0.0, 0, 0.3), 10, "learner", 4),
        (TimeShares(0.2, 0, 0.95), 4, "workers", 5),
        (TimeShares(0.9, 0, 1.0), 4, "workers", 8),
        (TimeShares(0.9, 0, 1.0), 24, "max_lag", 24),
        (TimeShares(0.6, 0, 0.5), 4, "max_lag", 4),
        (TimeShares(0.9, 0.8, 0.1), 4, "data", 1),
        (TimeShares(), 0, "workers", 1),
    ],
)
def test_bottleneck_and_the_workers_to_scale_to(shares, workers, cause, wanted):
    assert (paced(shares).bottleneck(workers), paced(shares).workers_wanted(workers)) == (cause, wanted)


@given(st.builds(TimeShares, *[st.floats(0, 1)] * 3), st.integers(1, 100), st.integers(1, 100))
def test_more_workers_are_asked_for_exactly_when_they_are_the_bottleneck(shares, workers, window):
    pace = paced(shares, window)
    assert (pace.workers_wanted(workers) > workers) == (pace.bottleneck(workers) == "workers")


def test_verdict_spans_several_long_steps_and_forgets_earlier_ones():
    pace = BottleneckEstimator(24)
    pace.step_seconds = 600
    for second in range(6000):  # it waits for the first half of each step, and trains in the second
        pace.note(1, TimeShares(waiting=second % 600 < 300, full=1))
    assert pace.bottleneck(2) == "workers"
    for _ in range(3000):
        pace.note(1, TimeShares(full=1))
    assert pace.bottleneck(2) == "learner"
