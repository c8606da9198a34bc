"""gpt-oss: a mixture of experts with attention sinks, and a sliding window in every other layer."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import softmax_over_chosen

FAMILY = ModelFamily(experts=Experts(router="router", weights=softmax_over_chosen))
