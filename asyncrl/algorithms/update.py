"""One step: from a batch of groups to new weights. Given the same weights, groups and settings, it is the same step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asyncrl.algorithms.advantages import advantages
from asyncrl.algorithms.losses import make_loss
from asyncrl.algorithms.sequences import TrainSequence, traces
from asyncrl.config import schema
from asyncrl.config.section import Section
from asyncrl.protocol.group import Group
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, Fate, Floats
from asyncrl.weights.adapter import Adapter


class StepSettings(Section):
    """Recorded with the step's groups before it runs."""

    learning_rate: float
    optimizer: schema.Optimizer
    loss: schema.Loss
    advantage: schema.Advantage


@dataclass(frozen=True)
class Outcome:
    fates_P: list[Fate]
    metrics: dict[str, float | None]
    before: list[tuple[int, TrainSequence, Floats]]
    """A group's number, one of its traces, and the learner's logprobs of it before the step, where it has them."""


def update(trainer: Trainer, groups_P: Sequence[Group], settings: StepSettings, reference: Adapter) -> Outcome:
    loss, optimizer = make_loss(settings.loss), settings.optimizer
    advantages_P_G = [advantages(group, settings.advantage) for group in groups_P]
    traces_P = [traces(group, advantages_G) for group, advantages_G in zip(groups_P, advantages_P_G, strict=True)]
    live = [p for p, advantages_G in enumerate(advantages_P_G) if is_live(advantages_G)]
    fates_P: list[Fate] = ["trained" if p in live else "no_signal" for p in range(len(groups_P))]
    if not live:
        unknown = dict.fromkeys(["grad_norm", "entropy", "clip_share", "kl", "sampler_kl", "effective_samples"])
        return Outcome(fates_P, {"loss": 0.0, "computed_tokens": 0, "skipped_updates": 0, **unknown}, [])

    owners_D, traces_D = zip(*[(p, trace) for p in live for trace in traces_P[p]], strict=True)
    data_D, kl = [trace.datum for trace in traces_D], None
    if settings.loss.kl_coef:
        data_D, kl = _penalise(data_D, trainer.forward(data_D, reference), settings.loss.kl_coef)
    count = min(optimizer.minibatches, len(live))
    minibatches = [[d for d, p in enumerate(owners_D) if p in live[m::count]] for m in range(count)]
    if loss.proximal and count * optimizer.passes > 1:
        data_D = [d.with_inputs(proximal_logprobs=p0) for d, p0 in zip(data_D, trainer.forward(data_D), strict=True)]

    # Groups without signal count here too, so that skipping them changes nothing but the cost.
    tokens_P = [sum(int(trace.datum.loss_fn_inputs["mask"].sum()) for trace in each) for each in traces_P]
    size = sum(map(len, traces_P)) if loss.per_sequence else sum(tokens_P)
    passes, norms = [], []
    for minibatch in minibatches * optimizer.passes:
        passes.append(trainer.forward_backward([data_D[d] for d in minibatch], loss, size / count))
        norms.append(trainer.optim_step(optimizer, settings.learning_rate))
    for place, p in enumerate(live):
        if not any(map(math.isfinite, norms[place % count :: count])):
            fates_P[p] = "failed"

    scored = sum(tokens_P[p] for p in live) * optimizer.passes
    metrics = {
        "loss": sum(each.loss for each in passes) / len(passes),
        "computed_tokens": sum(each.computed_tokens for each in passes),
        "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        "grad_norm": sum(norms) / len(norms),
        "entropy": sum(each.entropy for each in passes) / scored,
        "clip_share": sum(each.clipped for each in passes) / scored,
        "kl": kl,
        **_drift([data_D[d] for d in minibatches[0]], passes[0].logprobs_D),
    }
    before = [(owners_D[d], traces_D[d], p) for d, p in zip(minibatches[0], passes[0].logprobs_D, strict=True)]
    return Outcome(fates_P, {name: v if v is None or math.isfinite(v) else None for name, v in metrics.items()}, before)


def is_live(advantages_G: Sequence[float]) -> bool:
    return any(advantages_G)


def _drift(data_D: Sequence[Datum], logprobs_D: Sequence[Floats]) -> dict[str, float]:
    """With r = exp(p - q) before the step: the mean of r - 1 - log r, and (mean r)^2 / mean r^2."""
    inputs_D = [datum.loss_fn_inputs for datum in data_D]
    log_r = np.concatenate(
        [(p - each["logprobs"])[each["mask"] > 0] for p, each in zip(logprobs_D, inputs_D, strict=True)]
    )
    with np.errstate(all="ignore"):
        r = np.exp(log_r.astype(np.float64))
        return {"sampler_kl": float(np.mean(r - 1 - log_r)), "effective_samples": float(r.mean() ** 2 / np.mean(r**2))}


def _penalise(data_D: Sequence[Datum], reference_D: Sequence[Floats], coef: float) -> tuple[list[Datum], float]:
    """With d = q - the reference's logprob, each sampled token's advantage gains coef * (mean d - d)."""
    inputs_D = [datum.loss_fn_inputs for datum in data_D]
    d_D = [inputs["logprobs"] - reference for inputs, reference in zip(inputs_D, reference_D, strict=True)]
    mean = float(sum(d.sum() for d in d_D) / sum(inputs["mask"].sum() for inputs in inputs_D))
    return [
        datum.with_inputs(advantages=inputs["advantages"] + coef * (mean - d) * inputs["mask"])
        for datum, inputs, d in zip(data_D, inputs_D, d_D, strict=True)
    ], mean
