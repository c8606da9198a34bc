"""The KL penalty against the reference policy, and the KL between the sampler and the learner.

The suffix _D marks a list with one entry for each datum.
"""

from collections.abc import Sequence

import numpy as np

from asyncrl.types import Datum, Floats


def add_kl_penalty(
    data_D: Sequence[Datum], reference_logprobs_D: Sequence[Floats], coefficient: float
) -> tuple[list[Datum], float]:
    """Returns the data with the penalty in their advantages, and the mean KL in nats a token.

    A token's KL is its logprob under the sampler minus its logprob under the reference. Its advantage gains
    coefficient * (the batch's mean KL - its own KL).
    """
    kl_D = []
    for datum, reference_logprobs in zip(data_D, reference_logprobs_D, strict=True):
        kl_D.append(datum.loss_fn_inputs["logprobs"] - reference_logprobs)
    total_kl = sum(kl.sum() for kl in kl_D)
    sampled_tokens = sum(datum.loss_fn_inputs["mask"].sum() for datum in data_D)
    mean_kl = float(total_kl / sampled_tokens)

    penalised_D = []
    for datum, kl in zip(data_D, kl_D, strict=True):
        inputs = datum.loss_fn_inputs
        penalty = coefficient * (mean_kl - kl) * inputs["mask"]
        penalised_D.append(datum.with_inputs(advantages=inputs["advantages"] + penalty))
    return penalised_D, mean_kl


def off_policy_metrics(data_D: Sequence[Datum], learner_logprobs_D: Sequence[Floats]) -> dict[str, float]:
    """Measures how far the learner's policy is from the one that sampled the data.

    With r the importance ratio of a token, `sampler_kl` is the mean of r - 1 - log r, and `effective_samples` is
    (mean r)^2 / mean r^2.
    """
    log_ratios_D = []
    for datum, learner_logprobs in zip(data_D, learner_logprobs_D, strict=True):
        inputs = datum.loss_fn_inputs
        is_sampled = inputs["mask"] > 0
        log_ratios_D.append(learner_logprobs[is_sampled] - inputs["logprobs"][is_sampled])
    log_ratios = np.concatenate(log_ratios_D)
    with np.errstate(all="ignore"):
        ratios = np.exp(log_ratios.astype(np.float64))
        sampler_kl = np.mean(ratios - 1 - log_ratios)
        effective_samples = ratios.mean() ** 2 / np.mean(ratios**2)
    return {"sampler_kl": float(sampler_kl), "effective_samples": float(effective_samples)}
