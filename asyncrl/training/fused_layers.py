"""Compiles each decoder layer, which fuses its norms, RoPE, gating and the additions of LoRA into a few kernels.

Layers of one type share their compiled code. Attention, recurrent layers, routers and experts are `never_compiled`
within a layer, so the compiler sees nothing that differs from pass to pass but the number of tokens. The steps
around the experts' products are compiled on their own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from asyncrl.models.base import BaseModel
from asyncrl.models.compiler import MIN_COMPILED_TOKENS, compiled
from asyncrl.models.fast_paths import FastPath


def add_fused_layers(model: BaseModel) -> None:
    """Makes the layers run compiled whenever `FastPath.FUSED_LAYERS` is on."""
    for layer in model.layers:
        layer.forward = partial(_forward, model, layer.forward, compiled(layer.forward))
    for experts in model.mixture.layers.values():
        experts.is_fused = partial(_is_fused, model)


def _is_fused(model: BaseModel, tokens: int) -> bool:
    return FastPath.FUSED_LAYERS in model.fast_paths and tokens >= MIN_COMPILED_TOKENS


def _forward(
    model: BaseModel,
    plain: Callable[..., Any],
    fused: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = fused if _is_fused(model, hidden_states.shape[-2]) else plain
    return forward(hidden_states, *args, **kwargs)
