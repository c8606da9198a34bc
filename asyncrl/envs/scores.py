"""Converts the rewards and metrics that a user's code returns to finite floats."""

import math
from collections.abc import Mapping
from typing import Any

from asyncrl.runtime.errors import UserError
from asyncrl.types import Metrics

_MAX_MAGNITUDE = 1e30  # Advantages are float32.


def as_reward(value: Any) -> float:
    """Returns the value as a float. Raises if it is not a finite number, because a failure must not count as 0."""
    number = _float_or_nan(value)
    if not _is_in_range(number):
        raise UserError(
            f"the reward is {value!r:.80}. Return a finite number, or raise ProblemError if the row is at fault."
        )
    return number


def as_score(value: Any) -> float | Metrics:
    """Returns a reward function's result, which is a number or a dict of named parts."""
    if isinstance(value, Mapping) and value:
        return {str(name): as_reward(part) for name, part in value.items()}
    return as_reward(value)


def as_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Returns the metrics that are finite numbers. Metrics are only reported, so the others cause no error."""
    numbers = {str(name): _float_or_nan(value) for name, value in metrics.items()}
    return {name: number for name, number in numbers.items() if _is_in_range(number)}


def _is_in_range(number: float) -> bool:
    return abs(number) < _MAX_MAGNITUDE  # This is false for NaN.


def _float_or_nan(value: Any) -> float:
    if isinstance(value, str | bytes):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
