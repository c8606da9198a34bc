"""Tries out the trainer's compiled kernels on the real model and device, before they are trusted with a step.

Each must give the logprobs, entropy and gradient of the plain code, on a tree that spans several tiles of attention.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import BaseModel
from asyncrl.models.fast_paths import FastPath
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.training.data import weighted_datum
from asyncrl.training.fused_layers import add_fused_layers
from asyncrl.training.logprobs import token_logprobs
from asyncrl.training.packing import Microbatch
from asyncrl.types import Datum

log = logging.getLogger(__name__)

_COMPILED_PATHS = (FastPath.FUSED_LOGPROBS, FastPath.FLEX_ATTENTION, FastPath.FUSED_LAYERS)

_PROMPT_TOKENS = 140
_REPLY_TOKENS = (100, 60, 110, 90)
_TEMPERATURE = 0.9
_ADAPTER_SPREAD = 0.01


class _Outputs(NamedTuple):
    logprobs_N: Tensor
    logprobs_without_grad_N: Tensor
    entropy_N: Tensor
    gradient: Tensor


def trial_data(model: BaseModel) -> list[Datum]:
    """Returns a group of arbitrary but fixed replies to one prompt."""
    tokens = model.trial_tokens(_PROMPT_TOKENS + sum(_REPLY_TOKENS)).cpu().numpy()
    prompt, *replies = np.split(tokens, np.cumsum([_PROMPT_TOKENS, *_REPLY_TOKENS[:-1]]))
    data = []
    for reply in replies:
        datum = weighted_datum([*prompt.tolist(), *reply.tolist()], [0.0] * len(prompt) + [1.0] * len(reply))
        data.append(Datum(datum.model_input, datum.loss_fn_inputs, _TEMPERATURE))
    return data


def trial_weights(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a random adapter. A fresh one adds zero, which would hide a fault in the way that it is added."""
    generator = torch.Generator().manual_seed(0)
    return {name: _ADAPTER_SPREAD * torch.randn(each.shape, generator=generator) for name, each in parameters.items()}


def enable_compiled_kernels(
    model: BaseModel,
    microbatch: Microbatch,
    data: Sequence[Datum],
    gradients_of: Callable[[Tensor], Sequence[Tensor | None]],
    is_sharded: bool,
) -> None:
    """Switches on each kernel that passes."""

    def outputs() -> _Outputs:
        with torch.no_grad():
            without_grad = token_logprobs(model, microbatch, data)
        scores = token_logprobs(model, microbatch, data)
        gradients = [each.flatten() for each in gradients_of(scores.logprobs_N.mean()) if each is not None]
        return _Outputs(scores.logprobs_N.detach(), without_grad.logprobs_N, scores.entropy_N, torch.cat(gradients))

    def matches_plain_path() -> bool:
        try:
            actual = outputs()
        except Exception as error:
            if is_sharded:
                raise _cannot_fall_back(error) from error
            raise
        level = expected.logprobs_N.mean()  # Most of an arbitrary token's logprob is this, whatever its context.
        return (
            model.agree(actual.logprobs_N - level, expected.logprobs_N - level)
            and model.agree(actual.logprobs_without_grad_N - level, expected.logprobs_N - level)
            and model.agree(actual.entropy_N, expected.entropy_N)
            and model.agree(actual.gradient, expected.gradient, slack=3)
        )

    log.info("Compiling the learner's kernels. The first time, this can take a few minutes.")
    with model.mixture.fixed_routes():
        expected = outputs()
        model.fast_paths.try_out(FastPath.FUSED_LOGPROBS, matches_plain_path)
        if model.uses_trees:  # The trial says nothing of the other ways in which a model may attend.
            model.fast_paths.try_out(FastPath.FLEX_ATTENTION, matches_plain_path)
            add_fused_layers(model)
            model.fast_paths.try_out(FastPath.FUSED_LAYERS, matches_plain_path)


def disable_compiled_kernels(model: BaseModel, error: Exception, is_sharded: bool) -> None:
    """Goes back to the plain code after the compiler has failed in a step. Raises if that is in use already."""
    if is_sharded:
        raise _cannot_fall_back(error) from error
    paths = [path for path in _COMPILED_PATHS if path in model.fast_paths]
    if not paths:
        raise error
    for path in paths:
        model.fast_paths.switch_off(path, f"is off, because compiling failed in a step ({first_line(error)})")


def _cannot_fall_back(error: Exception) -> UserError:
    """Returns the error for a sharded model, whose other ranks are left in the middle of a pass."""
    cause = first_line(error)
    return UserError(f"A rank's compiled kernel failed ({cause}). Set TORCH_COMPILE_DISABLE=1 on each rank.")
