"""Held-out problems, played under one pinned version while training goes on. Their groups are only counted."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean, stdev
from typing import Any

from asyncrl.config import Config
from asyncrl.envs.sources import Source
from asyncrl.monitoring.accumulator import MetricAccumulator
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Problem

_CHECKED_ROWS = 2000
_OF_A_MODEL = {"model", "args", "max_tokens", "temperature"}
_MEASURED: dict[str, Any] = {
    **dict.fromkeys(("system_prompt", "rewards", "truncation", "tools", "opponents", "eval_opponents", "seats"), True),
    "judge": _OF_A_MODEL | {"function", "classifier", "label", "reads", "rubric", "principles", "reference_field"},
    "players": {"__all__": _OF_A_MODEL},
}


@dataclass
class Evaluation:
    step: int
    version: int
    undrawn: Iterator[tuple[str, int]]
    size: int
    test: int
    scored: int = 0
    failed: int = 0
    tally: MetricAccumulator = field(default_factory=MetricAccumulator)
    rewards: dict[str, list[float]] = field(default_factory=dict)  # of each problem, by environment
    example: tuple[Problem, Group] | None = None

    def metrics(self) -> dict[str, float | None]:
        """A problem that failed is left out of the means: a grader's failure is not a zero."""
        counts = {"version": self.version, "problems": self.scored, "failed": self.failed, "test": self.test}
        errors = {f"env/{env}/reward_error": stdev(r) / len(r) ** 0.5 for env, r in self.rewards.items() if len(r) > 1}
        means = {"reward": None, **self.tally.means(), **errors}
        return {f"eval_{name}": value for name, value in (means | counts).items()}


class Evaluations:
    def __init__(self, config: Config, sources: Mapping[str, Source]) -> None:
        self._test = _test(config, sources)
        self._sizes = {env: source.count for env, source in sources.items()}
        self.running: dict[int, Evaluation] = {}  # by version

    def begin(self, step: int, version: int) -> None:
        problems = ((env, index) for env, size in self._sizes.items() for index in range(size))
        self.running[version] = Evaluation(step, version, problems, sum(self._sizes.values()), self._test)

    def draw(self) -> Problem | None:
        """Its row is not yet read."""
        for evaluation in self.running.values():
            for env, index in evaluation.undrawn:
                return Problem(env, 0, index, "null", evaluation.version)
        return None

    def count(self, problem: Problem, group: Group | None) -> None:
        evaluation = self.running[problem.pinned or 0]
        if group is None:
            evaluation.failed += 1
            return
        evaluation.scored += 1
        evaluation.tally.add_group(problem.env, group)
        evaluation.rewards.setdefault(problem.env, []).append(fmean(each.reward for each in group.episodes))
        if evaluation.example is None or problem.index < evaluation.example[0].index:
            evaluation.example = problem, group

    def take_finished(self) -> list[Evaluation]:
        finished = [each for each in self.running.values() if each.scored + each.failed == each.size]
        return [self.running.pop(each.version) for each in finished]


def _test(config: Config, sources: Mapping[str, Source]) -> int:
    """A checksum of what an evaluation's reward depends on, besides the weights."""
    checksum = zlib.crc32(
        json.dumps([config.eval.temperature, config.template_args | config.image_args], default=str).encode()
    )
    for name, source in sorted(sources.items()):
        env = source.env
        settings: list[object] = [name, env.fingerprint, source.count, env.settings.options]
        settings += [env.settings.model_dump(include=_MEASURED), env.sampling.model_dump(exclude={"temperature"})]
        settings += [
            each.url for each in (env.settings.judge, *env.settings.players.values()) if each and not each.model
        ]
        checksum = zlib.crc32(json.dumps(settings, default=str).encode(), checksum)
        for index in islice(source.indices, _CHECKED_ROWS):
            with suppress(ProblemError):
                checksum = zlib.crc32(source.row_json(index).encode(), checksum)
    return checksum
