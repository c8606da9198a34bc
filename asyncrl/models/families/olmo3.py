"""Olmo 3, most of whose layers have a sliding window."""

from asyncrl.models.family import ModelFamily

FAMILY = ModelFamily()
