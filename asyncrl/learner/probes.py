"""Probes: a worker samples a few short replies under one version, so that the learner can check their logprobs.

A worker gets no lease until it has passed a probe. A fresh adapter is zero and hides faults, so the worker is probed
again after the first real update. Later probes supply `logprob_gap` with comparable tokens, since asynchronous
training may leave none.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asyncrl.learner.versions import PolicyVersion
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import CHUNK_BYTES, Probe

_OPENING = "A worker that joins is first asked to go on with this sentence, so that the"
_OPENING_TEMPERATURE = 1.5  # far from 1, so that a sampler that ignores the temperature stands out
_TEXT_PROMPT_TOKENS = 128
_IMAGE_PROMPT_TOKENS = 4000
_ANSWER_TOKENS = 5 * _IMAGE_PROMPT_TOKENS


@dataclass
class PendingProbe:
    """A probe that has been sent. It holds its version's weights until the answer has been checked."""

    probe: Probe
    version: PolicyVersion
    answer: Group | None = None


class Probes:
    """Decides which probe each worker is sent, and remembers who has passed."""

    def __init__(self, files: ModelFiles) -> None:
        prompt: Sequence[int] = files.tokenizer.encode(_OPENING)[: files.context // 2]
        self._opening = Probe(version=1, prompt=np.array(prompt, np.int32), temperature=_OPENING_TEMPERATURE)
        self._passed_on_trained_weights: dict[str, bool] = {}  # has every worker that has passed
        self._scheduled: dict[str, Probe] = {}
        self._pending: dict[str, PendingProbe] = {}

    def has_passed(self, worker: str) -> bool:
        return worker in self._passed_on_trained_weights

    def schedule(self, recent: Group) -> None:
        """Schedules a probe for each worker, on the first prompt of a recent group. Large images are left out."""
        prompt = recent.turns[0].observed
        image_count = max(0, -prompt.min())  # the tokens of image k are -(k + 1)
        images = recent.images[:image_count]
        image_bytes = sum(len(image.data or b"") for image in images)
        if not images or len(prompt) > _IMAGE_PROMPT_TOKENS or image_bytes > CHUNK_BYTES:
            prompt = prompt[prompt >= 0][-_TEXT_PROMPT_TOKENS:]
            images = []
        if len(prompt) > 0:
            probe = Probe(version=1, prompt=prompt, temperature=recent.temperature, images=images)
            self._scheduled = dict.fromkeys(self._passed_on_trained_weights, probe)

    def due(self, worker: str, latest: PolicyVersion) -> Probe | None:
        """Returns the probe that the worker has to answer, if any. It stays the same until it is answered."""
        if worker not in self._pending:
            probe = self._next_probe(worker, latest)
            if probe is None:
                return None
            self._pending[worker] = PendingProbe(probe.model_copy(update={"version": latest.number}), latest)
        pending = self._pending[worker]
        return pending.probe if pending.answer is None else None

    def receive(self, worker: str, version: int, answer: Group | None) -> None:
        """Takes a worker's answer to its probe.

        No answer means that the version was no longer to be had. The worker is then probed anew.
        """
        pending = self._pending.get(worker)
        if pending is None or pending.probe.version != version or pending.answer is not None:
            return
        if answer is None:
            del self._pending[worker]
        else:
            pending.answer = answer

    def answered(self) -> dict[str, PendingProbe]:
        """Returns, by worker, the probes whose answers are waiting to be checked."""
        return {worker: pending for worker, pending in self._pending.items() if pending.answer is not None}

    def approve(self, worker: str) -> None:
        if pending := self._pending.pop(worker, None):
            self._passed_on_trained_weights[worker] = pending.version.is_trained

    def forget(self, worker: str) -> None:
        self._passed_on_trained_weights.pop(worker, None)
        self._scheduled.pop(worker, None)
        self._pending.pop(worker, None)

    def _next_probe(self, worker: str, latest: PolicyVersion) -> Probe | None:
        if not self.has_passed(worker):
            return self._opening
        if latest.is_trained and not self._passed_on_trained_weights[worker]:
            return self._opening
        return self._scheduled.pop(worker, None)


def could_answer_a_probe(group: Group) -> bool:
    """Says whether the group is short, was sampled at a temperature, and has a reply to check in every episode."""
    for episode in group.episodes:
        if episode.excluded or not episode.turns or episode.turns[0].masked:
            return False
    return group.temperature != 0 and sum(turn.length for turn in group.turns) <= _ANSWER_TOKENS
