"""gpt-oss: a mixture of experts with attention sinks, and a sliding window in every other layer."""

from typing import Any

import torch
from torch import Tensor

from asyncrl.models.family import Experts, ModelFamily, SGLangLora
from asyncrl.models.router_weights import softmax_over_chosen


def _gate_rows_first(config: Any, name: str, b: Tensor) -> dict[str, Tensor]:
    """Parts the experts' alternating gate and up outputs, which SGLang interleaves again when it loads them."""
    if name != "gate_up_proj":
        return {name: b}
    return {name: torch.cat([b[:, 0::2], b[:, 1::2]], dim=1)}


FAMILY = ModelFamily(
    experts=Experts(router="router", weights=softmax_over_chosen),
    sglang=SGLangLora(arrange_outputs=_gate_rows_first),
)
