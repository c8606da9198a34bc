"""A reply in the making. It decides where a reply ends, so that every engine ends it at the same token."""

import random

from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Completion, LogprobQuery, ModelInput, SamplingParams, StopReason


class Generation:
    def __init__(
        self, prompt: ModelInput, params: SamplingParams, pinned: int | None, files: ModelFiles, context: int
    ) -> None:
        self.prompt, self.temperature, self.pinned = prompt.to_ints(), params.temperature, pinned
        if fault := files.prompt_fault(self.prompt, context):
            raise ProblemError(fault)
        self.room = min(params.max_tokens or context, context - len(self.prompt))
        self.random = random.Random(params.seed)
        self.stop_tokens = files.end_tokens | {stop for stop in params.stops if not isinstance(stop, str)}
        self.stop_strings = [stop for stop in params.stops if isinstance(stop, str)]
        self.watched = list(params.watched) if isinstance(params, LogprobQuery) else []
        self.watched_logprobs: list[float] = []
        self.stop_reason: StopReason | None = None
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._tokenizer = files.tokenizer

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        self.room -= 1
        if token in self.stop_tokens or any(map(self._has_written, self.stop_strings)):
            self.stop_reason = "stop"
        elif self.room == 0:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        return Completion(
            self.tokens, self._logprobs, self._versions, self.stop_reason or "length", self.watched_logprobs
        )

    def _has_written(self, text: str) -> bool:
        # A token holds at least a byte. One more is decoded because some tokenizers drop a leading space.
        return text in self._tokenizer.decode(self.tokens[-len(text.encode()) - 1 :])
