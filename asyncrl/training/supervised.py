"""The losses of the stages that learn from given replies. As with the policy losses, the trainer sums their terms."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from asyncrl.training.loss import Loss, Scored, Terms

CROSS_ENTROPY = Loss("cross_entropy", lambda t: Terms(-t.inputs["weights"] * t.p))
SQUARED_ERROR = Loss("squared_error", lambda t: Terms((t.p - t.inputs["ratings"]) ** 2))


class Comparisons(NamedTuple):
    """Each two sequences of a bundle, the better first. A bundle's weights add up to 1."""

    margins_C: Tensor
    tied_C: Tensor
    weights_C: Tensor


def comparisons(t: Scored, beta: float | None) -> Comparisons:
    """A sequence is worth its reward, or with `beta` that many times its log-ratio to the reference."""
    counts_S = torch.bincount(t.sequence)
    worth_N = t.p if beta is None else beta * (t.p - t.inputs["reference"])
    worth_S = t.p.new_zeros(len(counts_S)).index_add(0, t.sequence, worth_N)
    bundle_S, rank_S = (t.inputs[name][counts_S.cumsum(0) - 1] for name in ("bundle", "rank"))
    is_peer_S_S = bundle_S[:, None] == bundle_S
    is_ahead_S_S = (rank_S[:, None] < rank_S) | (rank_S[:, None] == rank_S).triu(1)
    first_C, second_C = (is_peer_S_S & is_ahead_S_S).nonzero(as_tuple=True)
    size_C = is_peer_S_S.sum(1)[first_C]
    return Comparisons(
        worth_S[first_C] - worth_S[second_C], rank_S[first_C] == rank_S[second_C], 2 / (size_C * (size_C - 1))
    )


def preference_loss(beta: float | None) -> Loss:
    """Bradley-Terry on rewards, or with `beta` DPO."""
    return Loss("preference", _bradley_terry).given(beta=beta)


def _bradley_terry(t: Scored, beta: float | None) -> Terms:
    """-log sigmoid(margin), and for a tie the mean of that both ways round"""
    margins_C, tied_C, weights_C = comparisons(t, beta)
    won_C, lost_C = -logsigmoid(margins_C), -logsigmoid(-margins_C)
    return Terms(weights_C * torch.where(tied_C, (won_C + lost_C) / 2, won_C))
