"""GLM-4.5 and its successors, which route as DeepSeek-V3 does."""

from asyncrl.models.family import Experts, ModelFamily
from asyncrl.models.router_weights import scaled_sigmoid

FAMILY = ModelFamily(experts=Experts(router="gate", weights=scaled_sigmoid))
