"""Makes a model's linear layers multiply 8-bit integers on a CPU, for sampling only.

Each row of a matrix has a scale of its own, and so has each token of the input. A few of a token's features are far
larger than the others, which would then all round to zero. So inputs and matrix are first rotated alike, a block of
features at a time. That spreads each large feature over its block, and leaves the product as it was.

Shape suffixes: T is the tokens, I the input features, and O the output features.
"""

import math
from typing import Any

import scipy.linalg
import torch
from torch import Tensor

from asyncrl.models.base import BaseModel
from asyncrl.models.cpu_half_weights import HalfLinear
from asyncrl.models.fast_paths import FastPath
from asyncrl.runtime.heap import return_freed_memory

_LARGEST = 127
_BLOCK = 64
_TRIAL_TOKENS = 8
_TRIAL_TOLERANCE = 0.05  # Rounding gives about 0.01.


class Int8Product:
    """Takes the place of one linear layer's forward pass."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        block = math.gcd(_BLOCK, layer.in_features)
        hadamard = torch.tensor(scipy.linalg.hadamard(block), dtype=torch.float32)
        self._rotation = hadamard.to(dtype)  # Its entries are 1 and -1, so the matrix's rotation also divides.
        weight_O_I, scales_O_1 = _quantise(_rotate(layer.weight.float(), hadamard / block))
        self._weight_I_O = weight_O_I.T
        self._scales_O = scales_O_1[:, 0]
        self._bias = layer.bias

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs_T_I, scales_T_1 = _quantise(_rotate(inputs.flatten(0, -2), self._rotation).float())
        outputs_T_O = torch._int_mm(inputs_T_I, self._weight_I_O).float().mul_(scales_T_1).mul_(self._scales_O)
        if self._bias is not None:
            outputs_T_O += self._bias
        return outputs_T_O.to(inputs.dtype).view(*inputs.shape[:-1], -1)


@torch.no_grad()
def use_int8(model: BaseModel) -> None:
    """Switches the decoder's linear layers and the output layer, if each one's trial gives nearly its own outputs.

    Routers and experts keep their precision.
    """
    layers = [model.model.get_submodule(path) for path in model.layout.linear]
    layers = [layer for layer in (*layers, model.output_layer) if _is_plain_linear(model, layer)]
    products = []

    def matches_own_outputs() -> bool:
        generator = torch.Generator().manual_seed(0)
        for layer in layers:
            products.append(Int8Product(layer, model.dtype))
            inputs_T_I = torch.randn(_TRIAL_TOKENS, layer.in_features, generator=generator).to(model.dtype)
            expected_T_O = layer(inputs_T_I).float()
            error = (products[-1](inputs_T_I) - expected_T_O).norm()
            if not error <= _TRIAL_TOLERANCE * expected_T_O.norm():
                return False
        return True

    if model.fast_paths.try_out(FastPath.INT8_PRODUCTS, matches_own_outputs):
        for layer, product in zip(layers, products, strict=True):
            layer.forward = product
    return_freed_memory()


def _is_plain_linear(model: BaseModel, layer: Any) -> bool:
    return type(layer) in (torch.nn.Linear, HalfLinear) and layer not in model.mixture.router_modules


def _rotate(rows_T_I: Tensor, rotation: Tensor) -> Tensor:
    return (rows_T_I.reshape(-1, len(rotation)) @ rotation).view(rows_T_I.shape)


def _quantise(rows_T_I: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows as integers, and the scale of each. It overwrites the rows."""
    scales_T_1 = rows_T_I.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(_LARGEST)
    return rows_T_I.div_(scales_T_1).round_().to(torch.int8), scales_T_1
