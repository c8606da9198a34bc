"""What one set of weights scored in one environment."""

from collections import defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from asyncrl.cli.evaluate.playing import Sample
from asyncrl.cli.evaluate.statistics import estimate, pass_at
from asyncrl.monitoring.accumulator import MetricAccumulator
from asyncrl.protocol.messages import Failure


class Results:
    """A sample that failed is left out, and counted: a grader's failure is not a zero."""

    def __init__(self, threshold: float) -> None:
        self._threshold, self._tally = threshold, MetricAccumulator()
        self._rewards = defaultdict[int, list[float]](list)
        self._passes = defaultdict[int, list[bool]](list)
        self._failed, self._reason = 0, ""

    def add(self, sample: Sample) -> None:
        if isinstance(group := sample.outcome, Failure):
            self._failed, self._reason = self._failed + 1, self._reason or group.reason
            return
        self._tally.add_group(sample.env, group)
        self._rewards[sample.index].append(fmean(episode.reward for episode in group.episodes))
        eval_score = fmean(episode.metrics.get("correct", episode.reward) for episode in group.episodes)
        self._passes[sample.index].append(eval_score >= self._threshold)

    @property
    def means(self) -> dict[int, float]:
        return {index: fmean(rewards) for index, rewards in self._rewards.items()}

    def summary(self, samples: int) -> dict[str, Any]:
        means, passes = self._tally.means(), {}
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            if chances := [pass_at(k, len(each), sum(each)) for each in self._passes.values() if len(each) >= k]:
                passes[str(k)] = fmean(chances)
        return {
            "problems": len(self._rewards),
            "failed": self._failed,
            "first_failure": self._reason or None,
            "reward": asdict(estimate(list(self.means.values()))) if self._rewards else None,
            "pass_at": passes,
            "reply_tokens": means.get("reply_tokens", 0.0),
            "truncated": means.get("truncated", 0.0),
            "metrics": {
                key.split("/", 3)[3]: value for key, value in means.items() if key.split("/")[2:3] == ["metrics"]
            },
        }
