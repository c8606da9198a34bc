"""A run's metrics as curves of bounded length, and its timeline."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_POINTS, _OWN_METRICS, _TIMELINE_STEPS = 500, 24, 20_000
_OF_STAGES = "loss", "accuracy", "margin", "error"
_CHARTS: dict[str, dict[str, str]] = {
    "KL, nats a token": {"kl": "from the start", "sampler_kl": "from the sampler"},
    "Entropy, nats a token": {"entropy": "entropy"},
    "Reply length, tokens": {"reply_tokens": "training", "eval_reply_tokens": "held out"},
    "Lag, steps": {"lag": "lag"},
    "Replies cut, and tokens clipped": {"truncated": "cut", "clip_share": "clipped"},
    "Gradient norm": {"grad_norm": "norm"},
    "Share of the time spent waiting": {"learner_wait": "learner", "rollout_wait": "workers"},
}


def charts(lines: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    points = defaultdict[str, list[tuple[int, float]]](list)
    for line in lines:
        for field, value in line.items():
            if isinstance(value, int | float):
                points[field].append((line["step"], value))
    paths = [field.removeprefix("eval_").split("/", 3) for field in points]
    envs = sorted({path[1] for path in paths if path[0] == "env"})
    wanted = {"Reward": {f"env/{env}/reward": env for env in envs}}
    wanted |= {"Held-out reward": {f"eval_env/{env}/reward": env for env in envs}} | _CHARTS
    if not envs:
        wanted = {name.title(): {name: "training", f"eval_{name}": "held out"} for name in _OF_STAGES} | wanted
    own = sorted({(path[1], path[3]) for path in paths if path[2:3] == ["metrics"]})
    for env, name in own[:_OWN_METRICS]:
        field = f"env/{env}/metrics/{name}"
        wanted[f"{env}: {name}"] = {field: "training", f"eval_{field}": "held out"}
    found = [
        {
            "title": title,
            "series": [{"name": name, "points": _thinned(points[f])} for f, name in fields.items() if points[f]],
        }
        for title, fields in wanted.items()
    ]
    return [chart for chart in found if chart["series"]]


def timeline(lines: Sequence[Mapping[str, Any]]) -> list[list[float | None]]:
    """For each of the latest steps: its number, and when its sampling and its training began and ended."""
    fields = "step", "sampling_began", "sampling_ended", "training_began", "elapsed"
    timed = [line for line in lines if line.get("training_began") is not None][-_TIMELINE_STEPS:]
    return [[None if line[field] is None else round(line[field], 2) for field in fields] for line in timed]


def _thinned(points: Sequence[tuple[int, float]]) -> list[list[float]]:
    """Each a step, and the mean, the least and the most of the values about it: a spike is not averaged away."""
    width = -(-len(points) // _POINTS)  # the same for all, or the noise would seem to change
    buckets = [np.array(points[start : start + width], np.float64) for start in range(0, len(points), width)]
    return [
        [
            round(each[:, 0].mean()),
            *(float(f"{value:.4g}") for value in (each[:, 1].mean(), each[:, 1].min(), each[:, 1].max())),
        ]
        for each in buckets
    ]
