"""The steps around the experts' grouped products. Each is a function of its own, so that a trainer can compile it.

Shape suffixes: T is the tokens, K the experts of one token, S the T × K pairs sorted by expert, and H the hidden size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.models.compiler import compiled, fix_sizes


class Sorting(NamedTuple):
    """The order that sorts the pairs of a token and an expert by expert, and the order that undoes it."""

    order_S: Tensor
    inverse_T_K: Tensor


class ExpertSteps(NamedTuple):
    dispatch: Callable[[Tensor, Sorting], Tensor]
    activate: Callable[[Callable[[Tensor], Tensor], Sequence[Tensor]], Tensor]
    combine: Callable[[Sequence[Tensor], Tensor | None, Sorting], Tensor]


def _dispatch(hidden_T_H: Tensor, sorting: Sorting) -> Tensor:
    """Returns each pair's input."""
    order_S, inverse_T_K = sorting
    repeated_T_K_H = hidden_T_H[:, None].expand(-1, inverse_T_K.shape[1], -1)
    fix_sizes(repeated_T_K_H, 1, 2)
    inputs_S_H: Tensor = _Permutation.apply(repeated_T_K_H.flatten(0, 1), order_S, inverse_T_K.flatten())
    return inputs_S_H


def _activate(activation: Callable[[Tensor], Tensor], terms: Sequence[Tensor]) -> Tensor:
    return activation(_total(terms))


def _combine(terms: Sequence[Tensor], weights_S_1: Tensor | None, sorting: Sorting) -> Tensor:
    """Returns each token's sum over its experts' outputs."""
    outputs_S_H = _total(terms)
    if weights_S_1 is not None:
        outputs_S_H = outputs_S_H * weights_S_1
    order_S, inverse_T_K = sorting
    fix_sizes(inverse_T_K, 1)
    by_token_S_H: Tensor = _Permutation.apply(outputs_S_H, inverse_T_K.flatten(), order_S)
    return by_token_S_H.view(*inverse_T_K.shape, outputs_S_H.shape[1]).sum(1)


def _total(terms: Sequence[Tensor]) -> Tensor:
    """Adds up a matrix's product, its adapter's and its bias."""
    for term in terms:
        fix_sizes(term, 1)
    return sum(terms[1:], terms[0])


class _Permutation(torch.autograd.Function):
    """Reorders rows. Its gradient is read in the inverse order, where torch's own would be sorted and summed."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(context: Any, grads: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = context.saved_tensors
        return grads[inverse], None, None


PLAIN_STEPS = ExpertSteps(_dispatch, _activate, _combine)
FUSED_STEPS = ExpertSteps(compiled(_dispatch), compiled(_activate), compiled(_combine))
