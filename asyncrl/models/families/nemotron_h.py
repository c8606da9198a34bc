"""Nemotron-H and Nemotron 3, in which each layer is one of Mamba2, attention, an MLP and a mixture of experts."""

from asyncrl.models.family import Experts, Mixer, ModelFamily, SGLangLora
from asyncrl.models.mixers import mamba2
from asyncrl.models.router_weights import scaled_sigmoid

FAMILY = ModelFamily(
    mixer=Mixer("Mamba2Mixer", mamba2, gpu_package="mamba_ssm", gpu_extra="mamba"),
    experts=Experts(router="gate", weights=scaled_sigmoid),
    frozen=("in_proj",),
    sglang=SGLangLora(lacks=("in_proj",)),  # It adapts only two of the five parts of that layer's output.
)
