"""The losses of the stages that learn from given replies. As with the policy losses, the trainer sums their terms."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from asyncrl.training.data import RANKING_ID
from asyncrl.training.loss import LossFunction, LossTerms, ScoredTokens


def _cross_entropy(tokens: ScoredTokens) -> LossTerms:
    return LossTerms(-tokens.inputs["weights"] * tokens.logprobs)


def _squared_error(tokens: ScoredTokens) -> LossTerms:
    predicted_ratings = tokens.logprobs  # These are a reward head's outputs.
    return LossTerms((predicted_ratings - tokens.inputs["ratings"]) ** 2)


CROSS_ENTROPY = LossFunction("cross_entropy", _cross_entropy)
SQUARED_ERROR = LossFunction("squared_error", _squared_error)


class Comparisons(NamedTuple):
    """Every pair of sequences within a ranking, the better one first. A ranking's weights add up to 1."""

    margins_C: Tensor
    """The first sequence's reward minus the second's."""
    tied_C: Tensor
    weights_C: Tensor


def compare_pairs(tokens: ScoredTokens, beta: float | None) -> Comparisons:
    """Compares the sequences of each ranking in pairs. A lower "rank" input is better.

    Without `beta`, a sequence's reward is the reward head's output. With `beta`, it is DPO's implicit reward: `beta`
    times the log-ratio of the policy to the reference.
    """
    lengths_S = tokens.lengths
    rewards_N = tokens.logprobs if beta is None else beta * (tokens.logprobs - tokens.inputs["reference"])
    rewards_S = tokens.logprobs.new_zeros(len(lengths_S)).index_add(0, tokens.sequence_index, rewards_N)

    last_token_S = lengths_S.cumsum(0) - 1
    ranking_S = tokens.inputs[RANKING_ID][last_token_S]
    rank_S = tokens.inputs["rank"][last_token_S]
    same_ranking_S_S = ranking_S[:, None] == ranking_S
    is_better_S_S = rank_S[:, None] < rank_S
    is_tied_S_S = (rank_S[:, None] == rank_S).triu(1)  # The upper triangle holds each tie once.
    first_C, second_C = (same_ranking_S_S & (is_better_S_S | is_tied_S_S)).nonzero(as_tuple=True)

    ranking_size_C = same_ranking_S_S.sum(1)[first_C]
    return Comparisons(
        margins_C=rewards_S[first_C] - rewards_S[second_C],
        tied_C=rank_S[first_C] == rank_S[second_C],
        weights_C=2 / (ranking_size_C * (ranking_size_C - 1)),
    )


def preference_loss(beta: float | None) -> LossFunction:
    """Returns the Bradley-Terry loss on a reward head's outputs or, with `beta`, the DPO loss."""
    return LossFunction("preference", _bradley_terry).with_options(beta=beta)


def _bradley_terry(tokens: ScoredTokens, beta: float | None) -> LossTerms:
    """Returns -log sigmoid(margin) for each comparison. A tie counts as half a win for each side."""
    pairs = compare_pairs(tokens, beta)
    first_wins_C = -logsigmoid(pairs.margins_C)
    second_wins_C = -logsigmoid(-pairs.margins_C)
    loss_C = torch.where(pairs.tied_C, (first_wins_C + second_wins_C) / 2, first_wins_C)
    return LossTerms(pairs.weights_C * loss_C)
