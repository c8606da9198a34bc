"""`logprob_gap`: whether each worker samples from the weights that the learner believes it does.

Only a token whose whole context was computed under known weights can tell. Overlap may leave none such in a batch,
so now and then each worker is sent a probe, pinned to a version that the learner keeps until the answer comes.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from asyncrl.learner.traces import Trace, traces
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import Probe
from asyncrl.training.trainer import Trainer
from asyncrl.types import Floats
from asyncrl.weights.adapter import Adapter

# Mean nats a token. Rounding gives about 1e-5 in float32, and 0.01 to 0.05 in bfloat16.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
_ENOUGH_TOKENS = 8
_PROBE_SECONDS = 600
_PROBE_PROMPT_TOKENS = 128


@dataclass
class Gaps:
    """|learner - sampler| for each token that can tell, by worker."""

    by_worker: dict[str, list[float]] = field(default_factory=dict)

    def add(self, worker: str, trace: Trace, logprobs: Floats, versions: Collection[int]) -> None:
        telling = np.isin(trace.context_versions, list(versions))
        gaps = np.abs(logprobs - trace.datum.loss_fn_inputs["logprobs"])[telling]
        self.by_worker.setdefault(worker, []).extend(gaps[np.isfinite(gaps)].tolist())

    def mean(self) -> float | None:
        gaps = [gap for each in self.by_worker.values() for gap in each]
        return sum(gaps) / len(gaps) if gaps else None

    def broken(self, dtype: str) -> dict[str, str]:
        """The workers whose gap the dtype does not explain, each with the reason in words."""
        means = {name: np.mean(gaps) for name, gaps in self.by_worker.items() if len(gaps) >= _ENOUGH_TOKENS}
        return {
            name: f"its logprobs differ from the learner's by {mean:.3g} a token, where {dtype} explains at most "
            f"{TOLERANCE[dtype]}. Check that it has the same model and libraries, and sound hardware."
            for name, mean in means.items()
            if mean > TOLERANCE[dtype]
        }


@dataclass(frozen=True)
class Answer:
    worker: str
    version: int
    adapter: Adapter
    group: Group

    def measure(self, trainer: Trainer, gaps: Gaps) -> None:
        traces_D = traces(self.group, [0.0] * len(self.group.episodes))
        logprobs_D = trainer.forward([trace.datum for trace in traces_D], self.adapter)
        for trace, logprobs in zip(traces_D, logprobs_D, strict=True):
            gaps.add(self.worker, trace, logprobs, [self.version])


class Probes:
    def __init__(self) -> None:
        self._out: dict[str, tuple[int, Adapter, float]] = {}
        self._answers: list[Answer] = []

    def ask(
        self, workers: Iterable[str], version: int, adapter: Adapter, like: Group, now: float
    ) -> list[tuple[str, Probe]]:
        """A probe, on the opening of a recent group, for each worker that does not still owe an answer."""
        self._out = {worker: out for worker, out in self._out.items() if now - out[2] < _PROBE_SECONDS}
        asked = [worker for worker in workers if worker not in self._out]
        self._out |= dict.fromkeys(asked, (version, adapter, now))
        prompt = like.turns[0].observed[-_PROBE_PROMPT_TOKENS:]
        return [(worker, Probe(version=version, prompt=prompt, temperature=like.temperature)) for worker in asked]

    def receive(self, worker: str, version: int, group: Group | None) -> None:
        if worker in self._out and self._out[worker][0] == version:
            _, adapter, _ = self._out.pop(worker)
            if group is not None:
                self._answers.append(Answer(worker, version, adapter, group))

    def take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        return answers
