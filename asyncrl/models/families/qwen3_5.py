"""Qwen3.5's dense models, in which most layers are gated DeltaNets."""

from typing import Any

from torch import Tensor

from asyncrl.models.family import Mixer, ModelFamily, SGLangLora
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


def _split_for_sglang(config: Any, name: str, b_O_R: Tensor) -> dict[str, Tensor]:
    if name != "in_proj_qkv":
        return {name: b_O_R}
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return dict(zip(("in_proj_q", "in_proj_k", "in_proj_v"), b_O_R.split([keys, keys, values]), strict=True))


FAMILY = ModelFamily(
    mixer=Mixer("GatedDeltaNet", _delta_net, gpu_package="fla", gpu_extra="deltanet"),
    frozen=("in_proj_a", "in_proj_b"),  # Each has one output a head, and SGLang cannot adapt them.
    sglang=SGLangLora(
        fused={"in_proj_qkv": "in_proj_qkvz", "in_proj_z": "in_proj_qkvz"},
        arrange_outputs=_split_for_sglang,
        text_class_lacks=("in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "k_proj", "v_proj"),
    ),
)
