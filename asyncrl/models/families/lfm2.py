"""LFM2, in which most layers are gated short convolutions."""

from typing import Any

from torch import Tensor

from asyncrl.models.family import Mixer, ModelFamily, SGLangLora
from asyncrl.models.recurrence import Recurrence


def _short_convolution(layer: Any, hidden_Q_H: Tensor, recurrence: Recurrence) -> Tensor:
    input_gate, output_gate, values = layer.in_proj(hidden_Q_H).chunk(3, dim=1)
    mixed = recurrence.convolve(layer.layer_idx, layer.conv, input_gate * values)
    output_Q_H: Tensor = layer.out_proj(output_gate * mixed)
    return output_Q_H


FAMILY = ModelFamily(
    mixer=Mixer("ShortConv", _short_convolution),
    sglang=SGLangLora(lacks=("in_proj", "out_proj")),
)
