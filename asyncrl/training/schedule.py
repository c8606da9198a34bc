"""The learning rate of each step."""

import math

from asyncrl.config.schema import Optimizer


def learning_rate(settings: Optimizer, step: int, total_steps: int | None) -> float:
    """Steps count from 1. Warm-up reaches the full rate at its last step; a decay reaches zero just after the run's."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.schedule == "constant" or total_steps is None:
        return settings.learning_rate
    done = (step - 1 - settings.warmup_steps) / (max(total_steps, step) - settings.warmup_steps)
    return settings.learning_rate * (1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)
