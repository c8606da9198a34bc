"""What an environment returns, as numbers."""

import math
from collections.abc import Mapping
from typing import Any

from asyncrl.runtime.errors import UserError
from asyncrl.types import Metrics

_MAX_NUMBER = 1e30  # advantages are float32


def as_reward(value: Any) -> float:
    number = _number(value)
    if not abs(number) < _MAX_NUMBER:
        raise UserError(
            f"the reward is {value!r:.80}. Return a finite number, or raise ProblemError if the row is at fault."
        )
    return number


def as_score(value: Any) -> float | Metrics:
    """A reward function's result: a number, or named parts."""
    if isinstance(value, Mapping) and value:
        return {str(name): as_reward(part) for name, part in value.items()}
    return as_reward(value)


def as_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Metrics are only reported, so one that is not a finite number is left out and fails nothing."""
    numbers = {str(name): _number(value) for name, value in metrics.items()}
    return {name: number for name, number in numbers.items() if abs(number) < _MAX_NUMBER}


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
