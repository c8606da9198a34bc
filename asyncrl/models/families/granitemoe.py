"""Granite 3's mixtures of experts."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import softmax_over_chosen

FAMILY = ModelFamily(experts=Experts(router="router", weights=softmax_over_chosen))
