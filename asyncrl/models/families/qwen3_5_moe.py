"""Qwen3.5's mixtures of experts."""

from dataclasses import replace

from asyncrl.models.families import qwen3_5
from asyncrl.models.family import Experts
from asyncrl.models.router_weights import softmax_over_chosen

FAMILY = replace(qwen3_5.FAMILY, experts=Experts(router="gate", weights=softmax_over_chosen))
