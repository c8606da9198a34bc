"""Turns a run's metrics into the report's charts, whose curves have a bounded length, and into its timeline."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_MAX_POINTS = 500
_MAX_ENV_METRICS = 24
_MAX_TIMELINE_STEPS = 20_000
_TIMELINE_FIELDS = ("step", "sampling_began", "sampling_ended", "training_began", "elapsed")
_STAGE_METRICS = ("loss", "accuracy", "margin", "error")

_Legend = dict[str, str]
"""The metrics that one chart draws, each with the name of its curve."""

_COMMON_CHARTS: dict[str, _Legend] = {
    "KL, nats a token": {"kl": "from the start", "sampler_kl": "from the sampler"},
    "Entropy, nats a token": {"entropy": "entropy"},
    "Reply length, tokens": {"reply_tokens": "training", "eval_reply_tokens": "held out"},
    "Lag, steps": {"lag": "lag"},
    "Replies cut, and tokens clipped": {"truncated": "cut", "clip_share": "clipped"},
    "Gradient norm": {"grad_norm": "norm"},
    "Share of the time spent waiting": {"learner_wait": "learner", "rollout_wait": "workers"},
}


def charts(lines: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the title and the curves of each chart for which the lines of metrics have a value."""
    points_by_metric: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for line in lines:
        for metric, value in line.items():
            if isinstance(value, int | float):
                points_by_metric[metric].append((line["step"], value))

    drawn = []
    for title, legend in _legends_by_title(points_by_metric).items():
        series = []
        for metric, name in legend.items():
            if points := points_by_metric.get(metric):
                series.append({"name": name, "points": _downsample(points)})
        if series:
            drawn.append({"title": title, "series": series})
    return drawn


def timeline(lines: Sequence[Mapping[str, Any]]) -> list[list[float | None]]:
    """Returns a row for each of the latest steps: its number, and when its sampling and training began and ended."""
    timed_lines = [line for line in lines if line.get("training_began") is not None]
    rows = []
    for line in timed_lines[-_MAX_TIMELINE_STEPS:]:
        values = [line[field] for field in _TIMELINE_FIELDS]
        rows.append([None if value is None else round(value, 2) for value in values])
    return rows


def _legends_by_title(metrics: Iterable[str]) -> dict[str, _Legend]:
    """Returns the charts that a run with these metrics may have, in the order of the page."""
    envs = set()
    env_metrics = set()  # An environment reports these itself, as env/ENV/metrics/NAME.
    for metric in metrics:
        match metric.removeprefix("eval_").split("/", 3):
            case ["env", env, "metrics", name]:
                envs.add(env)
                env_metrics.add((env, name))
            case ["env", env, *_]:
                envs.add(env)

    legends: dict[str, _Legend] = {}
    if envs:
        legends["Reward"] = {f"env/{env}/reward": env for env in sorted(envs)}
        legends["Held-out reward"] = {f"eval_env/{env}/reward": env for env in sorted(envs)}
    else:  # The run is a stage, such as SFT.
        for metric in _STAGE_METRICS:
            legends[metric.title()] = _training_and_held_out(metric)
    legends.update(_COMMON_CHARTS)
    for env, name in sorted(env_metrics)[:_MAX_ENV_METRICS]:
        legends[f"{env}: {name}"] = _training_and_held_out(f"env/{env}/metrics/{name}")
    return legends


def _training_and_held_out(metric: str) -> _Legend:
    return {metric: "training", f"eval_{metric}": "held out"}


def _downsample(points: Sequence[tuple[int, float]]) -> list[list[float]]:
    """Returns [step, mean, minimum, maximum] for each bucket of consecutive points.

    The extremes are kept so that a spike is not averaged away. The buckets have one width, or the noise would seem to
    change along the curve.
    """
    width = math.ceil(len(points) / _MAX_POINTS)
    buckets = []
    for start in range(0, len(points), width):
        steps, values = np.array(points[start : start + width], np.float64).T
        summary = [_four_digits(value) for value in (values.mean(), values.min(), values.max())]
        buckets.append([round(steps.mean()), *summary])
    return buckets


def _four_digits(value: float) -> float:
    return float(f"{value:.4g}")
