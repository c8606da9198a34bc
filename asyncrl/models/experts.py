"""Computes one layer's experts with a LoRA adapter on each, for the trainer and the embedded engine alike.

Shape suffixes: T is the tokens, K the experts of one token, S the T × K pairs sorted by expert, and E all experts.
I and O are a matrix's inputs and outputs, R is the adapter's rank, and H the hidden size.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.models.compiler import replace_forward
from asyncrl.models.expert_steps import FUSED_STEPS, PLAIN_STEPS, Sorting
from asyncrl.models.layout import ExpertMatrix

_GROUPED_MM_ALIGNMENT = 8  # Its rows must be multiples of 16 bytes.


class ExpertLora(NamedTuple):
    """The adapter of one matrix. Expert e adds `input @ down[e] @ up[e]` to its output. `up` includes the scale."""

    down_E_I_R: Tensor
    up_E_R_O: Tensor


class ExpertsLayer:
    """Takes over the forward pass of one of transformers' expert modules.

    By default it adds the adapter to copies of the experts' matrices, and runs transformers' own code on those. That is
    right for any module, but costs memory and time for every expert. `is_grouped` switches to the fast way.
    """

    def __init__(self, module: Any, matrices: Mapping[str, ExpertMatrix]) -> None:
        self.module = module
        self.matrices = matrices
        self.is_grouped = False
        self.lora: Callable[[], Mapping[str, ExpertLora]] = dict
        """Returns the adapter of each matrix that has one, by the matrix's name. Its owner replaces this."""
        self.is_fused: Callable[[int], bool] = lambda tokens: False
        """Says whether a pass of this many tokens takes compiled steps. A trainer that compiles replaces this."""
        self._own_forward = type(module).forward
        replace_forward(module, self._forward)

    def merged(self, lora: Mapping[str, ExpertLora], *args: Any, **kwargs: Any) -> Any:
        """Runs transformers' own forward pass, with the adapter added to the matrices."""
        module = copy.copy(self.module)  # Another thread may be using the original.
        module._parameters = dict(module._parameters)
        for name, (down_E_I_R, up_E_R_O) in lora.items():
            delta_E_I_O = down_E_I_R @ up_E_R_O
            delta = delta_E_I_O if self.matrices[name].is_transposed else delta_E_I_O.mT
            module._parameters[name] = module._parameters[name] + delta
        return self._own_forward(module, *args, **kwargs)

    def grouped(
        self, lora: Mapping[str, ExpertLora], hidden_T_H: Tensor, experts_T_K: Tensor, weights_T_K: Tensor
    ) -> Tensor:
        """Sorts the tokens by expert, and applies each expert and its low-rank adapter to its own tokens only."""
        module = self.module
        first, second = self.matrices
        tokens, top_k = experts_T_K.shape
        experts_S, order_S = experts_T_K.flatten().sort(stable=True)
        all_experts_E = torch.arange(self.matrices[first].experts, device=experts_S.device)
        ends_E = torch.searchsorted(experts_S, all_experts_E, right=True, out_int32=True)

        def terms(name: str, inputs_S_I: Tensor) -> list[Tensor]:
            stored = getattr(module, name)
            products = [
                _grouped_product(inputs_S_I, stored if self.matrices[name].is_transposed else stored.mT, ends_E)
            ]
            if name in lora:
                low_rank_S_R = _grouped_product(inputs_S_I, lora[name].down_E_I_R, ends_E)
                products.append(_grouped_product(low_rank_S_R, lora[name].up_E_R_O, ends_E))
            if getattr(module, "has_bias", False):
                products.append(getattr(module, f"{name}_bias")[experts_S])
            return products

        # Each gather is a permutation, so no gradient is summed in an order that could vary.
        steps = FUSED_STEPS if self.is_fused(tokens) else PLAIN_STEPS
        sorting = Sorting(order_S, order_S.argsort().view(tokens, top_k))
        inputs_S_H = steps.dispatch(hidden_T_H, sorting)
        weights_S_1 = weights_T_K.flatten()[order_S, None]
        weights_inputs = getattr(module, "weights_inputs", False)
        if weights_inputs:
            inputs_S_H = inputs_S_H * weights_S_1
        activated = steps.activate(module._apply_gate if module.has_gate else module.act_fn, terms(first, inputs_S_H))
        outputs_T_H = steps.combine(terms(second, activated), None if weights_inputs else weights_S_1, sorting)
        return outputs_T_H.to(hidden_T_H.dtype)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        compute = self.grouped if self.is_grouped else self.merged
        return compute(self.lora(), *args, **kwargs)


def padded_lora(down_E_I_R: Tensor, up_E_R_O: Tensor, dtype: torch.dtype) -> ExpertLora:
    """Returns the factors in this dtype, with zeros that bring their rank to one that a grouped product takes."""
    padding = -down_E_I_R.shape[2] % _GROUPED_MM_ALIGNMENT
    down_E_I_R = torch.nn.functional.pad(down_E_I_R.to(dtype), (0, padding))
    up_E_R_O = torch.nn.functional.pad(up_E_R_O.to(dtype), (0, 0, 0, padding))
    return ExpertLora(down_E_I_R.contiguous(), up_E_R_O.contiguous())


def _grouped_product(inputs_S_I: Tensor, matrices_E_I_O: Tensor, ends_E: Tensor) -> Tensor:
    """Multiplies each expert's rows, which end at `ends_E`, by that expert's matrix."""
    return torch.nn.functional.grouped_mm(inputs_S_I.contiguous(), matrices_E_I_O, offs=ends_E)
