"""A small batch for the trainer's tests, and its gradient as plain peft computes it."""

from typing import NamedTuple

import torch

from asyncrl.algorithms.losses import LOSSES
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import END, reference_logprobs, reference_model

SAMPLER_LOGPROB = -6  # `make_datum` gives this to every token.


class Case(NamedTuple):
    prompt: list[int]
    reply: list[int]
    advantage: float
    temperature: float


PROMPT = [0, 20, 21, END, 22, 23, 24, 25]  # The end token is also the padding.
CASES = [
    Case(PROMPT, [30, 31, 32, END], 1.0, 1.0),
    Case(PROMPT, [30, 31, 33, 34, 35, 36, 37], -0.5, 1.0),
    Case(PROMPT, [30, 31, 32, END], 0.25, 0.6),
    Case(PROMPT, [30, 31], 2.0, 1.0),
    Case(PROMPT, [END], -1.0, 1.0),
    Case([0, 20, 21, 40, 41], [30, 31, 32], 0.7, 1.3),
    Case([9], [8, 7, 6], -0.3, 1.0),
]
DATA = [make_datum(*case) for case in CASES]
LOSS = LOSSES["importance_sampling"]


def gradient(parameters):
    """Returns the gradients of the named parameters as one vector."""
    return torch.cat([parameters[name].grad.flatten().cpu() for name in sorted(parameters)])


def reference_loss(model):
    """Returns `LOSS` summed over `DATA`, computed one sequence at a time on a transformers model."""
    total = 0
    for case in CASES:
        logprobs = reference_logprobs(model, case.prompt, case.reply, case.temperature)
        ratios = (logprobs - SAMPLER_LOGPROB).exp()
        total -= (ratios * case.advantage).sum()
    return total


def reference_gradient(files, adapter):
    """Returns the gradient of `reference_loss`, with the adapter applied by peft."""
    model = reference_model(files, adapter)
    reference_loss(model).backward()
    return gradient({name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad})


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
