"""The preference loss, against values worked out on paper."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch

from asyncrl.stages.objectives import _concordance
from asyncrl.training.data import RANKING_ID
from asyncrl.training.loss import ScoredTokens
from asyncrl.training.supervised import preference_loss


def loss_and_gradients(rewards, ranks, ranking_ids):
    """Returns the Bradley-Terry loss of sequences of one token each, and its gradient for each reward."""
    outputs = torch.tensor(rewards, requires_grad=True)
    inputs = {"rank": torch.tensor(ranks), RANKING_ID: torch.tensor(ranking_ids)}
    tokens = ScoredTokens(outputs, inputs, torch.arange(len(ranks)), len(ranks))
    loss = preference_loss(None).terms(tokens).loss.sum()
    loss.backward()
    return loss.item(), outputs.grad.tolist()


def pair_loss(winner, loser):
    return math.log1p(math.exp(loser - winner))


def test_ranking_is_the_mean_of_its_pairs_and_a_tie_counts_both_ways():
    loss, _ = loss_and_gradients([0.5, 1.0, 2.0, 4.0, -1.0], ranks=[1, 0, 0, 1, 1], ranking_ids=[0, 1, 0, 1, 0])
    tie = (pair_loss(0.5, -1) + pair_loss(-1, 0.5)) / 2
    first_ranking = (pair_loss(2, 0.5) + pair_loss(2, -1) + tie) / 3
    second_ranking = pair_loss(1, 4)
    assert loss == pytest.approx(first_ranking + second_ranking)


@pytest.mark.parametrize(("margin", "loss", "gradients"), [(1e4, 0, [0, 0]), (-1e4, 1e4, [-1, 1])])
def test_huge_margins_stay_finite(margin, loss, gradients):
    assert loss_and_gradients([margin, 0.0], ranks=[0, 1], ranking_ids=[0, 0]) == (loss, gradients)


def test_concordance_is_the_share_of_pairs_in_order():
    predicted, true = np.random.default_rng(0).integers(0, 4, (2, 30))
    agreements = []
    for first, second in combinations(range(30), 2):
        if true[first] != true[second]:
            agreements.append(np.sign((predicted[first] - predicted[second]) * (true[first] - true[second])))
    assert _concordance(predicted, true) == pytest.approx((np.mean(agreements) + 1) / 2)
