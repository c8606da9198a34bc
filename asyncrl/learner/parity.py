"""Checks that each worker samples from the weights that the learner believes it does. This measures `logprob_gap`.

The sampler's logprob of a token can be compared with the learner's only if the token's whole context was computed
under the very weights that the learner uses.
"""

from collections.abc import Collection
from statistics import fmean

import numpy as np

from asyncrl.algorithms.sequences import TrainSequence, build_sequences
from asyncrl.algorithms.update import UpdateResult
from asyncrl.config import Config
from asyncrl.learner.batch import Batch
from asyncrl.learner.probes import PendingProbe, Probes
from asyncrl.learner.versions import PolicyVersion
from asyncrl.learner.workers import WorkerPool
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.training.backend import TrainerBackend
from asyncrl.types import Floats

TOLERANCE = {"float32": 0.01, "bfloat16": 0.25, "int8": 0.5}
"""In mean nats a token. Rounding gives about 1e-5 in float32, 0.01 to 0.05 in bfloat16, and about 0.06 in int8."""

_ENOUGH_TOKENS = 4  # the fewest that a probe's answer can have


def sampler_precision(config: Config) -> str:
    """Returns the key of `TOLERANCE` that applies to a run's workers."""
    return config.rollout.quantisation or config.dtype


class LogprobMismatch:
    """Collects |learner's logprob - sampler's logprob| for each comparable token, by worker."""

    def __init__(self) -> None:
        self._gaps: dict[str, list[float]] = {}

    def add(self, worker: str, sequence: TrainSequence, logprobs: Floats, versions: Collection[int]) -> None:
        """Records the gaps of one sequence.

        `logprobs` are the learner's, and `versions` are those that have the weights which computed them.
        """
        is_comparable = np.isin(sequence.context_versions, list(versions))
        gaps = np.abs(logprobs - sequence.datum.loss_fn_inputs["logprobs"])[is_comparable]
        self._gaps.setdefault(worker, []).extend(gaps[np.isfinite(gaps)].tolist())

    def merge(self, other: "LogprobMismatch") -> None:
        for worker, gaps in other._gaps.items():
            self._gaps.setdefault(worker, []).extend(gaps)

    def mean(self) -> float | None:
        gaps = [gap for worker_gaps in self._gaps.values() for gap in worker_gaps]
        return fmean(gaps) if gaps else None

    def faulty_workers(self, precision: str) -> dict[str, str]:
        """Returns the workers whose gap is larger than rounding explains, each with the reason in words."""
        reasons = {}
        for worker, gaps in self._gaps.items():
            if len(gaps) >= _ENOUGH_TOKENS and fmean(gaps) > TOLERANCE[precision]:
                reasons[worker] = (
                    f"its logprobs differ from the learner's by {fmean(gaps):.3g} a token, where {precision} "
                    f"explains at most {TOLERANCE[precision]}. Check that it has the same model (for an SGLang server: "
                    "--model-path and --revision, and no --quantization), and sound hardware."
                )
        return reasons


class ParityChecker:
    """Evicts the workers whose logprobs differ from the learner's."""

    def __init__(self, config: Config, probes: Probes, workers: WorkerPool, trainer: TrainerBackend) -> None:
        self._config = config
        self._probes = probes
        self._workers = workers
        self._trainer = trainer
        self._since_last_step = LogprobMismatch()

    async def check_probes(self) -> None:
        """Checks the probes that have been answered. It uses the trainer, so it must run between steps."""
        for worker, pending in self._probes.answered().items():
            mismatch = await self._measure(worker, pending)
            if self._probes.has_passed(worker):
                self._since_last_step.merge(mismatch)
            if reason := mismatch.faulty_workers(sampler_precision(self._config)).get(worker):
                self._workers.evict(worker, reason)
            else:
                self._workers.approve(worker)

    def check_parity(self, batch: Batch, result: UpdateResult, before: PolicyVersion) -> float | None:
        """Checks a step's own tokens, and returns its `logprob_gap`. `before` has the weights that it began with."""
        mismatch = self._since_last_step
        self._since_last_step = LogprobMismatch()
        if self._config.learner.deltas != "quantised":  # or else no token was sampled under exactly those weights
            same_weights = [
                number for number, version in batch.versions.items() if version.checksum == before.trainer_checksum
            ]
            for group_index, sequence, logprobs in result.pre_step_logprobs:
                mismatch.add(batch.entries[group_index].worker or "", sequence, logprobs, same_weights)
        for worker, reason in mismatch.faulty_workers(sampler_precision(self._config)).items():
            self._workers.evict(worker, reason)

        recent = next((group for group in batch.groups if group.turns), None)
        if recent and batch.step % self._config.learner.probe_every == 0:
            self._probes.schedule(recent)
        return mismatch.mean()

    async def _measure(self, worker: str, pending: PendingProbe) -> LogprobMismatch:
        assert pending.answer is not None
        sequences = build_sequences(pending.answer, [0.0] * len(pending.answer.episodes))
        data = [sequence.datum for sequence in sequences]
        adapter = await pending.version.adapter()
        logprobs_by_sequence = await run_in_thread(self._trainer.forward, data, adapter)
        mismatch = LogprobMismatch()
        for sequence, logprobs in zip(sequences, logprobs_by_sequence, strict=True):
            mismatch.add(worker, sequence, logprobs, [pending.version.number])
        return mismatch
