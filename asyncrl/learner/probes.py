"""Probes: a few short replies under one version, which the learner keeps until it has checked their logprobs.

A worker gets no work until it has passed one. A fresh adapter is zero and hides faults, so it is asked again after the
first real update. Later probes supply `logprob_gap` with tokens that can tell, of which overlap may leave none.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asyncrl.algorithms.sequences import traces
from asyncrl.learner.parity import LogprobMismatch
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import CHUNK_BYTES, Probe
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter

_OPENING = "A worker that joins is first asked to go on with this sentence, so that the"
_OPENING_TEMPERATURE = 1.5  # far from 1, so that a sampler that ignores it stands out
_PROMPT_TOKENS, LONGEST_PROMPT = 128, 4000  # of text, and with images


@dataclass
class PendingProbe:
    probe: Probe
    adapter: Adapter
    trained: bool
    answer: Group | None = None

    def measure(self, worker: str, trainer: Trainer) -> LogprobMismatch:
        assert self.answer is not None
        gaps, traces_D = LogprobMismatch(), traces(self.answer, [0.0] * len(self.answer.episodes))
        logprobs_D = trainer.forward([trace.datum for trace in traces_D], self.adapter)
        for trace, logprobs in zip(traces_D, logprobs_D, strict=True):
            gaps.add(worker, trace, logprobs, [self.probe.version])
        return gaps


def opening_prompt(files: ModelFiles) -> list[int]:
    return list(files.tokenizer.encode(_OPENING)[: files.context // 2])


class Probes:
    def __init__(self, opening: Sequence[int]) -> None:
        self._opening = Probe(version=1, prompt=np.array(opening, np.int32), temperature=_OPENING_TEMPERATURE)
        self._latest: tuple[int, Adapter, bool] | None = None
        self._passed: dict[str, bool] = {}  # whether on trained weights
        self._routine: dict[str, Probe] = {}
        self._out: dict[str, PendingProbe] = {}

    def has_passed(self, worker: str) -> bool:
        return worker in self._passed

    def offer(self, version: int, adapter: Adapter, trained: bool) -> None:
        self._latest = version, adapter, trained

    def revise(self, version: int, adapter: Adapter) -> None:
        """These are the weights that workers get under that version."""
        if self._latest and self._latest[0] == version:
            self._latest = version, adapter, self._latest[2]
        for question in self._out.values():
            if question.probe.version == version:
                question.adapter = adapter

    def schedule(self, like: Group) -> None:
        """One more for each worker, on the opening of a recent group: with its images, unless they are large."""
        prompt = like.turns[0].observed
        images = like.images[: max(0, -prompt.min())]
        if not images or len(prompt) > LONGEST_PROMPT or sum(len(each.data or b"") for each in images) > CHUNK_BYTES:
            prompt, images = prompt[prompt >= 0][-_PROMPT_TOKENS:], []
        if len(prompt):
            probe = Probe(version=1, prompt=prompt, temperature=like.temperature, images=images)
            self._routine = dict.fromkeys(self._passed, probe)

    def due(self, worker: str) -> Probe | None:
        """The same one until it is answered."""
        if worker not in self._out and self._latest:
            version, adapter, trained = self._latest
            is_proven = worker in self._passed and self._passed[worker] >= trained
            if subject := self._routine.pop(worker, None) if is_proven else self._opening:
                self._out[worker] = PendingProbe(subject.model_copy(update={"version": version}), adapter, trained)
        question = self._out.get(worker)
        return question.probe if question and question.answer is None else None

    def receive(self, worker: str, version: int, answer: Group | None) -> None:
        """Without an answer the version was gone, and the worker is asked anew."""
        question = self._out.get(worker)
        if question and question.probe.version == version and question.answer is None:
            question.answer = answer
            if answer is None:
                del self._out[worker]

    def answered(self) -> list[tuple[str, PendingProbe]]:
        return [(worker, question) for worker, question in self._out.items() if question.answer is not None]

    def approve(self, worker: str) -> None:
        if question := self._out.pop(worker, None):
            self._passed[worker] = question.trained

    def forget(self, worker: str) -> None:
        for table in (self._passed, self._routine, self._out):
            table.pop(worker, None)
