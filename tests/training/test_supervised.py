import math
from itertools import combinations

import numpy as np
import pytest
import torch

from asyncrl.stages.objectives import _concordance
from asyncrl.training.loss import Scored
from asyncrl.training.packing import pack_bundles, pack_rows, pack_trees
from asyncrl.training.supervised import preference_loss


def loss(rewards, ranks, bundles):
    p = torch.tensor(rewards, requires_grad=True)
    inputs = {"rank": torch.tensor(ranks), "bundle": torch.tensor(bundles)}
    (value := preference_loss(None).terms(Scored(p, inputs, torch.arange(len(ranks)))).loss.sum()).backward()
    return value.item(), p.grad.tolist()


def softplus(x):
    return math.log1p(math.exp(x))


def test_ranking_is_the_mean_of_its_pairs_and_a_tie_counts_both_ways():
    expected = (softplus(0.5 - 2) + softplus(-1 - 2) + (softplus(1.5) + softplus(-1.5)) / 2) / 3 + softplus(3)
    assert loss([0.5, 1.0, 2.0, 4.0, -1.0], [1, 0, 0, 1, 1], [0, 1, 0, 1, 0])[0] == pytest.approx(expected)


@pytest.mark.parametrize(("margin", "expected"), [(1e4, (0, [0, 0])), (-1e4, (1e4, [-1, 1]))])
def test_huge_margins_stay_finite(margin, expected):
    assert loss([margin, 0.0], [0, 1], [0, 0]) == expected


@pytest.mark.parametrize("packer", [pack_trees, pack_rows])
def test_bundle_stays_in_one_pack_and_a_tree_holds_its_prompt_once(packer):
    sequences = [[n // 2] * 10 + [50 + n] * (n + 1) for n in range(8)]
    packs = list(pack_bundles(packer, sequences, [n // 2 for n in range(8)], 20))
    assert [sorted(pack.places) for pack in packs] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert all(pack.tokens_B_T.ravel()[at].tolist() == sequences[n] for pack in packs for n, at in pack.places.items())
    assert packs[0].tokens_B_T.size == (13 if packer is pack_trees else 24)


def test_concordance_is_the_share_of_pairs_in_order():
    said, true = np.random.default_rng(0).integers(0, 4, (2, 30))
    pairs = [
        np.sign((said[a] - said[b]) * (true[a] - true[b])) for a, b in combinations(range(30), 2) if true[a] != true[b]
    ]
    assert _concordance(said, true) == pytest.approx((np.mean(pairs) + 1) / 2)
