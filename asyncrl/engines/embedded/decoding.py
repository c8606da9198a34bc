"""One decode step: the next token of every running sequence."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.types import Completion, SamplingParams, StopReason


class Generation:
    """A reply in the making."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, pinned: int | None, end_tokens: frozenset[int], tokenizer: Any
    ) -> None:
        self.params, self.pinned = params, pinned
        self.unread = prompt
        self.random = random.Random(params.seed)
        self.stop_reason: StopReason | None = None
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._tokenizer = tokenizer
        self._stop_tokens = end_tokens | {stop for stop in params.stop if not isinstance(stop, str)}
        self._stop_strings = [stop for stop in params.stop if isinstance(stop, str)]

    def append(self, token: int, logprob: float, version: int) -> None:
        self.unread = [token]
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        if token in self._stop_tokens or any(map(self._has_written, self._stop_strings)):
            self.stop_reason = "stop"
        elif len(self._tokens) >= self.params.max_tokens:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        return Completion(self._tokens, self._logprobs, self._versions, self.stop_reason or "length")

    def _has_written(self, text: str) -> bool:
        # A token holds at least a byte. One more is decoded because some tokenizers drop a leading space.
        return text in self._tokenizer.decode(self._tokens[-len(text.encode()) - 1 :])


def draw(logits_R_V: Tensor, rows: Sequence[int], generations: Sequence[Generation]) -> list[tuple[int, float]]:
    """A token and its logprob for each generation, from its row of the logits and its own random numbers."""
    sharing: dict[tuple[int, float], list[int]] = {}
    for index, (row, generation) in enumerate(zip(rows, generations, strict=True)):
        sharing.setdefault((row, generation.params.temperature), []).append(index)
    order, tokens, logprobs = [], [], []
    for (row, temperature), indices in sharing.items():
        logprobs_V = torch.log_softmax(logits_R_V[row] / (temperature or 1.0), dim=0)
        if temperature == 0:
            chosen = logprobs_V.argmax().expand(len(indices))
        else:
            # Inverting the cumulative distribution takes one random number a token, not one a vocabulary entry.
            cumulative_V = logprobs_V.exp().cumsum(0, dtype=torch.float64)
            uniform = cumulative_V.new_tensor([generations[index].random.random() for index in indices])
            chosen = torch.searchsorted(cumulative_V[:-1], uniform * cumulative_V[-1], right=True)
        order += indices
        tokens.append(chosen)
        logprobs.append(logprobs_V[chosen])
    drawn = dict(zip(order, zip(torch.cat(tokens).tolist(), torch.cat(logprobs).tolist(), strict=True), strict=True))
    return [drawn[index] for index in range(len(generations))]
