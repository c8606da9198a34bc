"""Computing in float32 on a CPU with matrices that stay in the 16 bits that they were published in.

The results are those of the widened model, in half of its memory. Widening a slab at a time costs nothing, because
the product then finds the slab in the processor's cache.
"""

import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_SLAB = 1 << 20  # numbers
_scratch = threading.local()  # fresh room for each slab would be cold, and would fragment the heap


def stored_dtype(folder: Path) -> torch.dtype | None:
    """The 16-bit type of all the weights, if they have one."""
    names = set()
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(names.pop()) if len(names) == 1 else None


def widen(model: Any) -> bool:
    """Make a model that was loaded in 16 bits compute in float32. It fails if loading rounded any constant."""
    if any(buffer.is_floating_point() and buffer.dtype != torch.float32 for buffer in model.buffers()):
        return False
    for layer in model.modules():
        if kind := {nn.Linear: NarrowLinear, nn.Embedding: NarrowEmbedding}.get(type(layer)):
            layer.stored = layer._parameters.pop("weight").detach()
            layer.__class__ = kind
    model.float().config.dtype = torch.float32
    return True


class _Narrow:
    stored: Tensor

    @property
    def weight(self) -> Tensor:
        """For code that goes round `forward`."""
        return self.stored.float()


class NarrowEmbedding(_Narrow, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.embedding(input, self.stored).float()


class NarrowLinear(_Narrow, nn.Linear):  # type: ignore[override]
    _packed: Any = None

    def forward(self, input: Tensor) -> Tensor:
        if self._packed is not None:
            return torch.ops.quantized.linear_dynamic_fp16(input, self._packed)  # type: ignore[no-any-return]
        output: Tensor = _Product.apply(input, self.stored)
        return output if self.bias is None else output + self.bias

    def pack(self) -> None:
        """For sampling alone: it ends gradients. With a few rows a product is bound by reading the matrix.

        FBGEMM reads it as float16, laid out in advance, and sums in float32: up to twice as fast. A bfloat16 number
        is a float16 too unless it is huge or tiny, and a matrix in which that matters stays as it is.
        """
        slabs, tolerance = _slabs(self.stored), torch.finfo(torch.float32).eps
        if all(tolerance * slab.norm() >= slab.sub_(slab.half()).norm() for _, slab in slabs):
            try:
                self._packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)
            except (AttributeError, RuntimeError):  # only x86 builds of torch have it
                log.debug("FBGEMM is not available.", exc_info=True)


class _Product(torch.autograd.Function):
    """x Wᵀ, whose backward pass keeps no widened copy of W."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stored_O_I: Tensor) -> Tensor:
        ctx.stored_O_I, outputs = stored_O_I, inputs.new_empty(*inputs.shape[:-1], len(stored_O_I))
        inputs_T_I, outputs_T_O = inputs.reshape(-1, inputs.shape[-1]), outputs.view(-1, len(stored_O_I))
        for rows, slab in _slabs(stored_O_I):
            torch.mm(inputs_T_I, slab.T, out=outputs_T_O[:, rows])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), (outputs, inputs) = gradients, ctx.stored_O_I.shape
        gradient_T_O, result = gradient.reshape(-1, outputs), gradient.new_empty(*gradient.shape[:-1], inputs)
        for rows, slab in _slabs(ctx.stored_O_I):
            result.view(-1, inputs).addmm_(gradient_T_O[:, rows], slab, beta=1 if rows.start else 0)
        return result, None


def _slabs(stored_O_I: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each is good until the next."""
    if len(getattr(_scratch, "room", ())) < _SLAB:
        with torch.inference_mode(False):
            _scratch.room = torch.empty(_SLAB)
    height = _SLAB // stored_O_I.shape[1]
    for start in range(0, len(stored_O_I), height):
        slab = stored_O_I[rows := slice(start, start + height)]
        yield rows, _scratch.room[: slab.numel()].view(slab.shape).copy_(slab)
