import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.monitoring.bottleneck import BottleneckEstimator, TimeShares

SHARE = st.floats(0, 1)
COUNT = st.integers(1, 100)


def estimator_after(shares, max_in_flight=24):
    estimator = BottleneckEstimator(max_in_flight)
    estimator.record(10, shares)
    return estimator


def estimator_after_long_steps():
    """Records ten steps of ten minutes. The learner waits in the first half of each, and trains in the second."""
    estimator = BottleneckEstimator(max_in_flight=24)
    estimator.step_seconds = 600
    for second in range(6000):
        is_waiting = second % 600 < 300
        estimator.record(1, TimeShares(waiting=float(is_waiting), full=1))
    return estimator


@pytest.mark.parametrize(
    ("shares", "workers", "bottleneck", "wanted"),
    [
        (TimeShares(waiting=0.05, full=0.9), 4, "learner", 4),
        (TimeShares(waiting=0.0, full=0.3), 10, "learner", 4),
        (TimeShares(waiting=0.2, full=0.95), 4, "workers", 5),
        (TimeShares(waiting=0.9, full=1.0), 4, "workers", 8),
        (TimeShares(waiting=0.9, full=1.0), 24, "max_lag", 24),
        (TimeShares(waiting=0.6, full=0.5), 4, "max_lag", 4),
        (TimeShares(waiting=0.9, without_data=0.8, full=0.1), 4, "data", 1),
        (TimeShares(), 0, "workers", 1),
    ],
)
def test_time_shares_decide_the_bottleneck_and_the_workers_to_scale_to(shares, workers, bottleneck, wanted):
    estimator = estimator_after(shares)
    assert estimator.bottleneck(workers) == bottleneck
    assert estimator.workers_wanted(workers) == wanted


@given(shares=st.builds(TimeShares, SHARE, SHARE, SHARE), workers=COUNT, max_in_flight=COUNT)
def test_more_workers_are_asked_for_exactly_when_they_are_the_bottleneck(shares, workers, max_in_flight):
    estimator = estimator_after(shares, max_in_flight)
    wants_more = estimator.workers_wanted(workers) > workers
    assert wants_more == (estimator.bottleneck(workers) == "workers")


def test_estimate_spans_several_long_steps():
    assert estimator_after_long_steps().bottleneck(workers=2) == "workers"


def test_estimate_forgets_earlier_steps():
    estimator = estimator_after_long_steps()
    for _ in range(3000):
        estimator.record(1, TimeShares(waiting=0, full=1))
    assert estimator.bottleneck(workers=2) == "learner"
