"""Qwen3's mixtures of experts."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import softmax_over_all

FAMILY = ModelFamily(experts=Experts(router="gate", weights=softmax_over_all))
