"""Qwen3-Next: a mixture of experts in which most layers are gated DeltaNets."""

from typing import Any

import torch
from torch import Tensor

from asyncrl.models.family import Experts, Mixer, ModelFamily, SGLangLora
from asyncrl.models.mixers import gated_delta_net
from asyncrl.models.recurrence import Recurrence
from asyncrl.models.router_weights import softmax_over_all

# SGLang cannot size the DeltaNet's layers, and it sizes the attention's without the output gate.
_NOT_ON_SGLANG = ("in_proj_qkvz", "out_proj", "q_proj", "k_proj", "v_proj")


def _delta_net(layer: Any, hidden_Q_H: Tensor, recurrence: Recurrence) -> Tensor:
    # The two projections interleave their outputs by head, and the layer has a method that parts them.
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden_Q_H[None]), layer.in_proj_ba(hidden_Q_H[None]))
    query, key, value, gate, strength, decay = (part[0].flatten(1) for part in parts)
    return gated_delta_net(layer, recurrence, torch.cat([query, key, value], dim=1), gate, strength, decay)


FAMILY = ModelFamily(
    mixer=Mixer("GatedDeltaNet", _delta_net, gpu_package="fla", gpu_extra="deltanet"),
    experts=Experts(router="gate", weights=softmax_over_all),
    frozen=("in_proj_ba", *_NOT_ON_SGLANG),
    sglang=SGLangLora(lacks=_NOT_ON_SGLANG),
)
