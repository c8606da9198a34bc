"""Qwen3.5's dense models, in which most layers are gated DeltaNets."""

from typing import Any

from torch import Tensor

from asyncrl.models.family import Mixer, ModelFamily
from asyncrl.models.mixers import gated_delta_net
from asyncrl.models.recurrence import Recurrence


def _delta_net(layer: Any, hidden_Q_H: Tensor, recurrence: Recurrence) -> Tensor:
    return gated_delta_net(
        layer,
        recurrence,
        query_key_value=layer.in_proj_qkv(hidden_Q_H),
        gate=layer.in_proj_z(hidden_Q_H),
        strength=layer.in_proj_b(hidden_Q_H),
        decay=layer.in_proj_a(hidden_Q_H),
    )


FAMILY = ModelFamily(
    mixer=Mixer("GatedDeltaNet", _delta_net, gpu_package="fla", gpu_extra="deltanet"),
    frozen=("in_proj_a", "in_proj_b"),  # Each has one output a head, and SGLang cannot adapt them.
)
