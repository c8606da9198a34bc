"""What one set of weights scored in one environment."""

from collections import defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from asyncrl.cli.evaluate.sampling import Sample
from asyncrl.cli.evaluate.statistics import estimate, pass_at
from asyncrl.monitoring.accumulator import EvalAccumulator
from asyncrl.protocol.messages import Failure


class EnvResults:
    """Adds pass@k and an interval to the `EvalAccumulator` that a run's own evaluations use."""

    def __init__(self, env: str, pass_threshold: float) -> None:
        self._env = env
        self._pass_threshold = pass_threshold
        self._accumulator = EvalAccumulator()
        self._passes = defaultdict[int, list[bool]](list)  # By problem, whether each sample passed.
        self._first_failure = ""

    def add(self, sample: Sample) -> None:
        if isinstance(sample.outcome, Failure):
            self._accumulator.add_failure()
            self._first_failure = self._first_failure or sample.outcome.reason
            return
        self._accumulator.add_group(self._env, sample.index, sample.outcome)
        score = fmean(episode.metrics.get("correct", episode.reward) for episode in sample.outcome.episodes)
        self._passes[sample.index].append(score >= self._pass_threshold)

    def problem_rewards(self) -> dict[int, float]:
        """Returns each problem's mean reward over its samples, by the problem's index."""
        return self._accumulator.problem_rewards(self._env)

    def summary(self, samples: int) -> dict[str, Any]:
        """Returns the fields that `--json` prints for these weights."""
        rewards = list(self.problem_rewards().values())
        means = self._accumulator.means()
        prefix = f"env/{self._env}/metrics/"
        return {
            "problems": len(rewards),
            "failed": self._accumulator.failed,
            "first_failure": self._first_failure or None,
            "reward": asdict(estimate(rewards)) if rewards else None,
            "pass_at": self._pass_rates(samples),
            "reply_tokens": means.get("reply_tokens", 0.0),
            "truncated": means.get("truncated", 0.0),
            "metrics": {name.removeprefix(prefix): mean for name, mean in means.items() if name.startswith(prefix)},
        }

    def _pass_rates(self, samples: int) -> dict[str, float]:
        """Returns pass@k for k = 1, 2, 4, ... and for `samples`, each over the problems with k scored samples."""
        powers_of_two = {2**power for power in range(samples.bit_length())}
        rates = {}
        for k in sorted(powers_of_two | {samples}):
            enough = [passes for passes in self._passes.values() if len(passes) >= k]
            if enough:
                rates[str(k)] = fmean(pass_at(k, len(passes), passes.count(True)) for passes in enough)
        return rates
