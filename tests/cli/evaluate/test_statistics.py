from dataclasses import astuple
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from asyncrl.cli.evaluate.statistics import compare, estimate, pass_at


def test_passes_and_failures_get_wilsons_interval():
    assert astuple(estimate([1] * 8 + [0] * 2)) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert astuple(estimate([0] * 10)) == pytest.approx((0, 0, 0.2775), abs=1e-4)


def test_other_rewards_get_students_interval():
    half_width = 4.3027 / 3**0.5
    assert astuple(estimate([1, 2, 3])) == pytest.approx((2, 2 - half_width, 2 + half_width), abs=1e-4)


def test_one_problem_gets_no_interval():
    assert astuple(estimate([0.5])) == (0.5, None, None)


def test_interval_covers_the_true_mean_though_a_problems_samples_are_correlated():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(1000):
        pass_rates = rng.beta(0.3, 0.3, 40)
        mean_rewards = rng.binomial(8, pass_rates) / 8
        interval = estimate(mean_rewards.tolist())
        is_covered.append(interval.low <= 0.5 <= interval.high)
    assert 0.93 < fmean(is_covered) < 0.97


@pytest.mark.parametrize(("k", "passed"), [(1, 2), (3, 2), (3, 0), (5, 2), (6, 1)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k, passed):
    passes = [index < passed for index in range(6)]
    expected = fmean(any(subset) for subset in combinations(passes, k))
    assert pass_at(k, 6, passed) == pytest.approx(expected)


def test_comparison_of_passes_is_a_sign_test_on_the_shared_problems():
    first = dict(enumerate([1] * 9 + [0, 1, 1]))
    second = dict(enumerate([0] * 9 + [1, 1]))
    comparison = compare(first, second)
    assert (comparison.better, comparison.worse, comparison.equal) == (9, 1, 1)
    assert comparison.difference.mean == pytest.approx(8 / 11)
    assert comparison.p_value == pytest.approx(2 * 11 / 1024)


def test_comparison_of_other_rewards_is_a_paired_t_test():
    comparison = compare({0: 11.0, 1: 52.0, 2: 93.0}, {0: 10.0, 1: 50.0, 2: 90.0})
    assert comparison.p_value == pytest.approx(0.0742, abs=1e-4)  # t is 3.464, with 2 degrees of freedom.


def test_equal_rewards_have_a_p_value_of_one():
    assert compare({0: 0.5}, {0: 0.5}).p_value == 1


def test_there_is_no_comparison_without_a_shared_problem():
    assert compare({0: 1}, {1: 1}) is None
