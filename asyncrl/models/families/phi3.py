"""Phi-3 and Phi-4, whose attention and MLP projections are fused."""

from asyncrl.models.family import ModelFamily

FAMILY = ModelFamily()
