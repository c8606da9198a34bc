"""DeepSeek-V3 and R1: a mixture of experts with multi-head latent attention."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import scaled_sigmoid

FAMILY = ModelFamily(experts=Experts(router="gate", weights=scaled_sigmoid))
