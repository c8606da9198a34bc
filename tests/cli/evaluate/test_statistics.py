from dataclasses import astuple
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from asyncrl.cli.evaluate.statistics import compare, estimate, pass_at


def test_intervals_have_their_textbook_values():
    assert astuple(estimate([1] * 8 + [0] * 2)) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert astuple(estimate([0] * 10)) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert astuple(estimate([1, 2, 3])) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4)
    assert astuple(estimate([0.5])) == (0.5, None, None)


def test_interval_covers_the_truth_though_a_problems_samples_are_alike():
    chance = np.random.default_rng(0)
    trials = [estimate((chance.binomial(8, chance.beta(0.3, 0.3, 40)) / 8).tolist()) for _ in range(1000)]
    assert 0.93 < fmean(each.low <= 0.5 <= each.high for each in trials) < 0.97


@pytest.mark.parametrize(("k", "passed"), [(1, 2), (3, 2), (3, 0), (5, 2), (6, 1)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k, passed):
    assert pass_at(k, 6, passed) == pytest.approx(fmean(min(each) < passed for each in combinations(range(6), k)))


def test_comparison_is_paired_and_only_on_shared_problems():
    found = compare(dict(enumerate([1] * 9 + [0, 1, 1])), dict(enumerate([0] * 9 + [1, 1])))
    assert (found.better, found.worse, found.equal, found.difference.mean) == (9, 1, 1, pytest.approx(8 / 11))
    assert found.p_value == pytest.approx(2 * 11 / 1024)
    steady = compare({0: 11.0, 1: 52.0, 2: 93.0}, {0: 10.0, 1: 50.0, 2: 90.0})
    assert steady.p_value == pytest.approx(0.0742, abs=1e-4)  # t = 3.464, with 2 degrees of freedom
    assert (compare({0: 0.5}, {0: 0.5}).p_value, compare({0: 1}, {1: 1})) == (1, None)
