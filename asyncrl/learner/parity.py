"""`logprob_gap`: whether each worker samples from the weights that the learner believes it does.

Only a token whose whole context was computed under known weights can tell.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from asyncrl.algorithms.sequences import TrainSequence
from asyncrl.types import Floats

# Mean nats a token. Rounding gives about 1e-5 in float32, and 0.01 to 0.05 in bfloat16.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
_ENOUGH_TOKENS = 4  # the fewest that a probe can have


@dataclass
class LogprobMismatch:
    """|learner - sampler| for each token that can tell, by worker."""

    by_worker: dict[str, list[float]] = field(default_factory=dict)

    def add(self, worker: str, trace: TrainSequence, logprobs: Floats, versions: Collection[int]) -> None:
        telling = np.isin(trace.context_versions, list(versions))
        gaps = np.abs(logprobs - trace.datum.loss_fn_inputs["logprobs"])[telling]
        self.by_worker.setdefault(worker, []).extend(gaps[np.isfinite(gaps)].tolist())

    def include(self, other: "LogprobMismatch") -> None:
        for worker, gaps in other.by_worker.items():
            self.by_worker.setdefault(worker, []).extend(gaps)

    def mean(self) -> float | None:
        gaps = [gap for each in self.by_worker.values() for gap in each]
        return sum(gaps) / len(gaps) if gaps else None

    def broken(self, dtype: str) -> dict[str, str]:
        """The workers whose gap the dtype does not explain, each with the reason in words."""
        means = {name: np.mean(gaps) for name, gaps in self.by_worker.items() if len(gaps) >= _ENOUGH_TOKENS}
        return {
            name: f"its logprobs differ from the learner's by {mean:.3g} a token, where {dtype} explains at most "
            f"{TOLERANCE[dtype]}. Check that it has the same model (for an SGLang server: --model-path and "
            "--revision, and no --quantization), and sound hardware."
            for name, mean in means.items()
            if mean > TOLERANCE[dtype]
        }
