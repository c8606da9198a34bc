"""Qwen3's dense models."""

from asyncrl.models.family import ModelFamily

FAMILY = ModelFamily()
