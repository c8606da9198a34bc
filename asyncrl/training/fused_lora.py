"""A frozen linear layer with its LoRA term, for compiled layers.

The low-rank product is written first, and the layer's own product is added to it in place. That addition is free,
because the large product is limited by arithmetic and not by memory. Left to itself, the compiler would write the large
product, copy it, and then add the small one.

Shape suffixes: T is the tokens, I the layer's inputs, O its outputs, and R the adapter's rank.
"""

from typing import Any

import torch
from torch import Tensor


def lora_linear(inputs_T_I: Tensor, frozen_O_I: Tensor, down_R_I: Tensor, up_O_R: Tensor, scale: float) -> Tensor:
    """Returns x Wᵀ + scale · x Aᵀ Bᵀ. The frozen matrix W gets no gradient."""
    output_T_O: Tensor = _LoraLinear.apply(inputs_T_I, frozen_O_I, down_R_I, up_O_R, scale)
    return output_T_O


@torch.library.custom_op("asyncrl::sum_of_products", mutates_args=())
def _sum_of_products(small_left: Tensor, small_right: Tensor, large_left: Tensor, large_right: Tensor) -> Tensor:
    return (small_left @ small_right).addmm_(large_left, large_right)


@_sum_of_products.register_fake
def _(small_left: Tensor, small_right: Tensor, large_left: Tensor, large_right: Tensor) -> Tensor:
    return small_left.new_empty(small_left.shape[0], small_right.shape[1])


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs_T_I: Tensor, frozen_O_I: Tensor, down_R_I: Tensor, up_O_R: Tensor, scale: float
    ) -> Any:
        low_rank_T_R = (inputs_T_I @ down_R_I.T) * scale
        context.save_for_backward(inputs_T_I, frozen_O_I, down_R_I, up_O_R, low_rank_T_R)
        context.scale = scale
        return _sum_of_products(low_rank_T_R, up_O_R.T, inputs_T_I, frozen_O_I.T)

    @staticmethod
    def backward(context: Any, grads_T_O: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None]:
        inputs_T_I, frozen_O_I, down_R_I, up_O_R, low_rank_T_R = context.saved_tensors
        low_rank_grads_T_R = (grads_T_O @ up_O_R) * context.scale
        input_grads_T_I = _sum_of_products(low_rank_grads_T_R, down_R_I, grads_T_O, frozen_O_I)
        down_grads_R_I = low_rank_grads_T_R.T @ inputs_T_I
        up_grads_O_R = grads_T_O.T @ low_rank_T_R
        return input_grads_T_I, None, down_grads_R_I, up_grads_O_R, None
