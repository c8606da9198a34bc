"""From a group to the sequences that are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asyncrl.images.chunks import ImageChunk, restored
from asyncrl.protocol.group import Group, Turn
from asyncrl.types import Datum, Ints, ModelInput

MIXED = -1


@dataclass(frozen=True)
class TrainSequence:
    """`context_versions` has, at each sampled token, the one version that computed all its context, or else MIXED."""

    datum: Datum
    context_versions: Ints


def traces(group: Group, advantages_G: Sequence[float]) -> list[TrainSequence]:
    found = []
    sequences, images = group.unfold(), [picture.chunk for picture in group.images]
    for episode, advantage in zip(group.episodes, advantages_G, strict=True):
        run: list[Turn] = []
        for turn, ends in zip(episode.turns, episode.ends, strict=True):
            run.append(turn)
            tokens = next(sequences)
            if ends:
                if trained := [turn for turn in run if not (turn.masked or episode.excluded)]:
                    found.append(_trace(tokens, images, trained, advantage, group.temperature))
                run = []
    return found


def _trace(
    tokens: Ints, images: Sequence[ImageChunk], turns: Sequence[Turn], advantage: float, temperature: float
) -> TrainSequence:
    mask, logprobs = np.zeros((2, len(tokens) - 1), np.float32)
    context_versions = np.full(len(tokens) - 1, MIXED, np.int32)
    for turn in turns:
        reply = slice(turn.length - len(turn.tokens) - 1, turn.length - 1)
        mask[reply], logprobs[reply] = 1, turn.logprobs
        # A prompt is computed under the version of its reply's first token.
        unchanged = np.logical_and.accumulate(turn.versions == turn.versions[0])
        context_versions[reply] = np.where(unchanged, turn.versions, MIXED)
    inputs = {"target_tokens": tokens[1:], "mask": mask, "logprobs": logprobs, "advantages": mask * advantage}
    return TrainSequence(
        Datum(ModelInput.from_ints(restored(tokens[:-1].tolist(), images)), inputs, temperature), context_versions
    )
