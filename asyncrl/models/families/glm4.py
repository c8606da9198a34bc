"""GLM-4's dense models, whose MLP projections are fused."""

from asyncrl.models.family import ModelFamily

FAMILY = ModelFamily()
