"""Converts between the two forms of logprobs: end to end for a loss, and one array a datum for the caller."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.training.loss import ScoredTokens
from asyncrl.training.packing import Microbatch
from asyncrl.types import Datum, Floats


def scored_positions(datum: Datum) -> np.ndarray:
    """Returns the positions at which the datum's mask is on."""
    return np.flatnonzero(datum.loss_fn_inputs["mask"])


def to_scored_tokens(data: Sequence[Datum], logprobs_D: Sequence[Floats]) -> ScoredTokens:
    """Returns the logprobs that a trainer returned for `data` in the form that a loss takes."""
    pieces = [logprobs[scored_positions(datum)] for datum, logprobs in zip(data, logprobs_D, strict=True)]
    logprobs_N = torch.tensor(np.concatenate(pieces))
    return with_loss_inputs(logprobs_N, data)


def with_loss_inputs(logprobs_N: Tensor, data: Sequence[Datum]) -> ScoredTokens:
    """Returns the logprobs of the data's scored tokens together with the loss inputs of the same tokens."""
    positions_D = [scored_positions(datum) for datum in data]
    inputs = {}
    for name in data[0].loss_fn_inputs.keys() - {"target_tokens", "mask"}:
        pieces = [datum.loss_fn_inputs[name][positions] for datum, positions in zip(data, positions_D, strict=True)]
        inputs[name] = logprobs_N.new_tensor(np.concatenate(pieces))
    counts_D = [len(positions) for positions in positions_D]
    sequence_index_N = np.arange(len(data)).repeat(counts_D)
    return ScoredTokens(logprobs_N, inputs, torch.tensor(sequence_index_N, device=logprobs_N.device))


def zero_logprobs(data: Sequence[Datum]) -> list[Floats]:
    """Returns an array of zeros for each datum, for `scatter_logprobs` to fill."""
    return [np.zeros(datum.model_input.length, np.float32) for datum in data]


def scatter_logprobs(
    logprobs_N: Tensor, microbatch: Microbatch, data: Sequence[Datum], logprobs_D: list[Floats]
) -> None:
    """Writes a microbatch's logprobs into `logprobs_D`, at the scored positions of its sequences."""
    values_N = logprobs_N.cpu().numpy()
    start = 0
    for index in microbatch.nodes_by_datum:
        positions = scored_positions(data[index])
        logprobs_D[index][positions] = values_N[start : start + len(positions)]
        start += len(positions)
