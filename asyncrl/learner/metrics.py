"""The learner's metrics sink. Each part of the learner is given it, and reports events as they happen.

An event goes to Prometheus at once, and is also counted toward the next step's line of metrics.jsonl.
"""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from asyncrl.learner.batch import Batch
from asyncrl.learner.timeline import Timeline
from asyncrl.monitoring.accumulator import MetricAccumulator
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.protocol.group import Group
from asyncrl.types import Fate, Setback

_COUNTED_FIELDS = ("sampled_tokens", "trained", "no_signal", "failed", "error", "stale", "lost", "outage", "refilled")


class LearnerMetrics:
    """A `MetricsSink` that also takes the events of a group's life."""

    def __init__(
        self,
        envs: Iterable[str],
        prometheus: PrometheusMetrics,
        health: Health,
        fates: Mapping[Fate, int],
        elapsed: float,
    ) -> None:
        """`fates` and `elapsed` are the run's totals before this start."""
        self.timeline = Timeline(elapsed)
        self.fates = Counter[Fate](fates)
        self.last_group_at = time.monotonic()
        self._prometheus = prometheus
        self._health = health
        self._means = MetricAccumulator()  # since the last step, as are the counts
        self._counts = Counter[str]()
        for env in envs:
            prometheus.start_at_zero("reply_tokens", env)
            prometheus.start_at_zero("truncated_replies_total", env)
            for fate in get_args(Fate):
                prometheus.start_at_zero("groups_total", env, fate)
            for setback in get_args(Setback):
                prometheus.start_at_zero("setbacks_total", env, setback)

    def add(self, name: str, amount: float, *labels: str) -> None:
        self._prometheus.add(name, amount, *labels)

    def set(self, name: str, value: float | None, *labels: str) -> None:
        self._prometheus.set(name, value, *labels)

    def observe(self, name: str, value: float, *labels: str) -> None:
        self._prometheus.observe(name, value, *labels)

    def group_accepted(self) -> None:
        self._health.progressed()
        self.last_group_at = time.monotonic()

    def group_refilled(self, env: str, group: Group) -> None:
        """Reports a group that dynamic sampling has dropped. Its rewards still count toward the step's means."""
        self._means.add_group(env, group)
        self._counts["refilled"] += 1
        self._counts["sampled_tokens"] += group.sampled_tokens
        self._count_fate(env, "no_signal")

    def group_was_stale(self, group: Group) -> None:
        for turn in group.turns:
            self._means.add("stale_reply_tokens", len(turn.tokens))

    def attempt_failed(self, env: str, setback: Setback) -> None:
        self._counts[setback] += 1
        self.add("setbacks_total", 1, env, setback)

    def problem_failed(self, env: str) -> None:
        self._counts["failed"] += 1
        self._count_fate(env, "failed")

    def end_step(self, batch: Batch, fates: Sequence[Fate]) -> dict[str, float | None]:
        """Returns the step's fields about its groups, about the events since the last step, and about time."""
        for entry, group, fate in zip(batch.entries, batch.groups, fates, strict=True):
            env = entry.problem.env
            self._means.add_group(env, group)
            self._counts["sampled_tokens"] += group.sampled_tokens
            self._counts[fate] += 1
            self._count_fate(env, fate)
            for turn in group.turns:
                self.observe("reply_tokens", len(turn.tokens), env)
                if turn.truncated:
                    self.add("truncated_replies_total", 1, env)
        fields = {
            **self.timeline.end_step(batch, self._counts["sampled_tokens"]),
            "lag": batch.lag,
            **self._means.means(),
            **{name: self._counts[name] for name in _COUNTED_FIELDS},
        }
        self._means = MetricAccumulator()
        self._counts = Counter()
        return fields

    def _count_fate(self, env: str, fate: Fate) -> None:
        self.fates[fate] += 1
        self.add("groups_total", 1, env, fate)
