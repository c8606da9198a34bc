"""Scored tokens in two forms: end to end for a loss, and an array a datum for the caller."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.training.loss import Scored
from asyncrl.training.packing import Microbatch
from asyncrl.types import Datum, Floats


def scored_positions(datum: Datum) -> np.ndarray:
    return np.flatnonzero(datum.loss_fn_inputs["mask"])


def as_scored(data: Sequence[Datum], logprobs_D: Sequence[Floats]) -> Scored:
    """What `forward` gave, as a loss takes it."""
    scored = [logprobs[scored_positions(datum)] for datum, logprobs in zip(data, logprobs_D, strict=True)]
    return for_loss(torch.tensor(np.concatenate(scored)), data)


def for_loss(logprobs_N: Tensor, data: Sequence[Datum]) -> Scored:
    positions_D = [scored_positions(datum) for datum in data]
    inputs = {
        name: logprobs_N.new_tensor(
            np.concatenate([datum.loss_fn_inputs[name][at] for datum, at in zip(data, positions_D, strict=True)])
        )
        for name in data[0].loss_fn_inputs.keys() - {"target_tokens", "mask"}
    }
    sequence_N = np.arange(len(data)).repeat([len(at) for at in positions_D])
    return Scored(logprobs_N, inputs, torch.tensor(sequence_N, device=logprobs_N.device))


def blank_logprobs(data: Sequence[Datum]) -> list[Floats]:
    return [np.zeros(datum.model_input.length, np.float32) for datum in data]


def spread(logprobs_N: Tensor, pack: Microbatch, data: Sequence[Datum], logprobs_D: list[Floats]) -> None:
    rest = logprobs_N.cpu().numpy()
    for index in pack.places:
        at = scored_positions(data[index])
        logprobs_D[index][at], rest = rest[: len(at)], rest[len(at) :]
