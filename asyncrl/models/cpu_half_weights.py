"""Computes in float32 on a CPU, with matrices that stay in the 16 bits that they were published in.

The results are those of the float32 model, in half of its memory. A matrix is converted one slab of rows at a time.
That costs nothing, because the product then finds the slab in the processor's cache.
A suffix names a tensor's axes: T is for tokens, I for input features, and O for output features.
"""

import threading
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_SLAB_NUMBERS = 1 << 20
_scratch = threading.local()  # A new buffer for each slab would be cold, and would fragment the heap.


def stored_dtype(folder: Path) -> torch.dtype | None:
    """Returns the 16-bit dtype of all the weights in the folder, or None if they do not share one."""
    dtypes = set()
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            dtypes |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return _HALF_DTYPES.get(dtypes.pop()) if len(dtypes) == 1 else None


def compute_in_float32(model: Any) -> bool:
    """Makes a model that was loaded in 16 bits compute in float32. Returns False if loading rounded any constant."""
    if any(buffer.is_floating_point() and buffer.dtype != torch.float32 for buffer in model.buffers()):
        return False
    half_classes: dict[type, type] = {nn.Linear: HalfLinear, nn.Embedding: HalfEmbedding}
    for layer in model.modules():
        if type(layer) in half_classes:
            layer.stored = layer._parameters.pop("weight").detach()
            layer.__class__ = half_classes[type(layer)]
    model.float()
    model.config.dtype = torch.float32
    return True


class _HalfWeight:
    stored: Tensor

    @property
    def weight(self) -> Tensor:
        """A float32 copy, for code that reads the weight without calling `forward`."""
        return self.stored.float()


class HalfEmbedding(_HalfWeight, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.embedding(input, self.stored).float()


class HalfLinear(_HalfWeight, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        output_T_O: Tensor = _HalfProduct.apply(input.reshape(-1, self.in_features), self.stored)
        if self.bias is not None:
            output_T_O = output_T_O + self.bias
        return output_T_O.view(*input.shape[:-1], self.out_features)


class _HalfProduct(torch.autograd.Function):
    """Computes x Wᵀ, and keeps no float32 copy of W for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs_T_I: Tensor, stored_O_I: Tensor) -> Tensor:
        ctx.stored_O_I = stored_O_I
        outputs = [_linear(inputs_T_I, slab) for _, slab in _slabs(stored_O_I)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (output_grad_T_O,) = grads
        parts = (_linear(output_grad_T_O[:, rows], slab.T) for rows, slab in _slabs(ctx.stored_O_I))
        return reduce(Tensor.add_, parts), None


def _linear(inputs_T_I: Tensor, weight_O_I: Tensor) -> Tensor:
    """Returns x Wᵀ. torch's usual library for float32 leaves out AVX-512 on AMD's processors, and oneDNN does not."""
    if not torch.backends.mkldnn.is_available():
        return inputs_T_I @ weight_O_I.T
    outputs_T_O: Tensor = torch.ops.mkldnn._linear_pointwise(inputs_T_I, weight_O_I, None, "none", [], "")
    return outputs_T_O


def _slabs(stored_O_I: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields the matrix's rows in float32, some at a time. Each slab overwrites the one before it."""
    if len(getattr(_scratch, "buffer", ())) < _SLAB_NUMBERS:
        with torch.inference_mode(False):
            _scratch.buffer = torch.empty(_SLAB_NUMBERS)
    height = _SLAB_NUMBERS // stored_O_I.shape[1]
    for start in range(0, len(stored_O_I), height):
        rows = slice(start, start + height)
        half_slab = stored_O_I[rows]
        slab = _scratch.buffer[: half_slab.numel()].view(half_slab.shape)
        yield rows, slab.copy_(half_slab)
