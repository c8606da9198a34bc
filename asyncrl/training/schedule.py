"""The learning-rate schedule."""

import math

from asyncrl.config.schema import Optimizer


def learning_rate(settings: Optimizer, step: int, total_steps: int | None) -> float:
    """Returns the learning rate of a step, counted from 1.

    No step has a rate of zero: warm-up reaches the full rate at its last step, and a decay reaches zero one step
    after the run's last.
    """
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.schedule == "constant" or total_steps is None:
        return settings.learning_rate
    decay_steps = max(total_steps, step) - settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / decay_steps
    if settings.schedule == "linear":
        return settings.learning_rate * (1 - progress)
    cosine_factor = (1 + math.cos(math.pi * progress)) / 2
    return settings.learning_rate * cosine_factor
