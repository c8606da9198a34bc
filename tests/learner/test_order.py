from collections import Counter
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.learner.order import Stream, mix


def test_environments_are_mixed_by_weight():
    drawn = islice(mix([Stream("a", 5, weight=3), Stream("b", 50)], 0, None), 40)
    assert Counter(env for env, _, _ in drawn) == {"a": 30, "b": 10}


def test_each_epoch_has_every_problem_in_an_order_of_its_own():
    indices = [index for _, _, index in mix([Stream("a", 20)], 0, 2)]
    assert sorted(indices[:20]) == sorted(indices[20:]) == list(range(20))
    assert indices[:20] != indices[20:]


@given(st.integers(1, 15))
def test_resuming_anywhere_skips_and_repeats_nothing(cut):
    whole = list(mix([Stream("a", 5)], 7, 3))
    epoch = whole[cut - 1][1]
    drawn = [index for _, each, index in whole[:cut] if each == epoch]
    assert list(mix([Stream("a", 5, epoch=epoch, drawn=drawn)], 7, 3)) == whole[cut:]
