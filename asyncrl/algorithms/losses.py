"""Policy losses. Each gives a term a token; the trainer sums them and divides by the caller's denominator.

p is the learner's logprob, q the sampler's, r = exp(p - q), and A the advantage. A loss's keyword parameters are its
options in the [loss] table. The clip thresholds bound the ratio: they are not epsilons.
"""

from collections.abc import Callable
from typing import Annotated, TypeAlias

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from asyncrl.config import schema
from asyncrl.config.validation import declared_options
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.training.loss import Loss, Scored, Terms

Low: TypeAlias = Annotated[float, Field(ge=0, le=1)]
High: TypeAlias = Annotated[float, Field(ge=1)]

_MAX_LOG_RATIO = 20.0  # past any clip, and far from overflow, where 0 * inf would make the gradient NaN


LOSSES: dict[str, Loss] = {}


def make_loss(settings: schema.Loss) -> Loss:
    if settings.name not in LOSSES:
        raise UserError(f'There is no loss.name "{settings.name}". {suggestion(settings.name, LOSSES)}')
    loss = LOSSES[settings.name]
    return loss.given(**declared_options(loss.terms, settings, "loss.", {"t"}))


def _loss(**traits: bool) -> Callable[[Callable[..., Terms]], Callable[..., Terms]]:
    def register(terms: Callable[..., Terms]) -> Callable[..., Terms]:
        LOSSES[terms.__name__] = Loss(terms.__name__, terms, **traits)
        return terms

    return register


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _pessimistic(r: Tensor, A: Tensor, low: float, high: float) -> Terms:
    """-min(r A, clip(r) A)"""
    clipped = torch.where(A > 0, r > high, r < low) & (A != 0)
    return Terms(-torch.where(clipped, r.clamp(low, high), r) * A, clipped)


@_loss()
def importance_sampling(t: Scored) -> Terms:
    """-r A"""
    return Terms(-_ratio(t.p - t.q) * t.A)


@_loss()
def cispo(t: Scored, clip_low_threshold: Low = 0.0, clip_high_threshold: High = 4.0) -> Terms:
    """-stopgrad(clip(r)) p A"""
    r = _ratio(t.p.detach() - t.q)
    weight = r.clamp(clip_low_threshold, clip_high_threshold)
    return Terms(-weight * t.p * t.A, weight != r)


@_loss()
def ppo(t: Scored, clip_low_threshold: Low = 0.8, clip_high_threshold: High = 1.2) -> Terms:
    """-min(r A, clip(r) A)"""
    return _pessimistic(_ratio(t.p - t.q), t.A, clip_low_threshold, clip_high_threshold)


@_loss(proximal=True)
def decoupled_ppo(
    t: Scored, clip_low_threshold: Low = 0.8, clip_high_threshold: High = 1.2, weight_cap: High = 4.0
) -> Terms:
    """min(exp(p0 - q), cap) times PPO's term on exp(p - p0), with p0 the learner's logprob before the step"""
    p0 = t.inputs.get("proximal_logprobs", t.p.detach())  # the two are equal until the step's first update
    loss, clipped = _pessimistic(_ratio(t.p - p0), t.A, clip_low_threshold, clip_high_threshold)
    return Terms(_ratio(p0 - t.q).clamp(max=weight_cap) * loss, clipped)


@_loss(per_sequence=True)
def gspo(t: Scored, clip_low_threshold: Low = 0.9997, clip_high_threshold: High = 1.0004) -> Terms:
    """-min(s A, clip(s) A) / n, with s = exp(mean(p - q)) over the sequence's n tokens"""
    n = torch.bincount(t.sequence)
    log_s = t.p.new_zeros(len(n)).index_add(0, t.sequence, t.p.detach() - t.q) / n
    # Its value is s, and its gradient reaches this token alone, so advantages may differ along a sequence.
    s = _ratio(log_s[t.sequence] + (t.p - t.p.detach()))
    loss, clipped = _pessimistic(s, t.A, clip_low_threshold, clip_high_threshold)
    return Terms(loss / n[t.sequence], clipped)


@_loss()
def dro(t: Scored, beta: NonNegativeFloat = 0.05) -> Terms:
    """-p A + beta (p - q)^2 / 2"""
    return Terms(-t.p * t.A + 0.5 * beta * (t.p - t.q) ** 2)
