"""Qwen1.5-MoE and Qwen2-MoE, which have a shared expert beside the routed ones."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import softmax_over_all

FAMILY = ModelFamily(experts=Experts(router="gate", weights=softmax_over_all))
