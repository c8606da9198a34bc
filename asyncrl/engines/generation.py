"""The state of one completion while it is being sampled."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from asyncrl.model_input import history_of
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import (
    Completion,
    KeptSets,
    LogprobQuery,
    ModelInput,
    Routes,
    SamplingParams,
    StopReason,
    Truncation,
    UntilLength,
)


class SampledToken(NamedTuple):
    token: int
    logprob: float
    kept_set: Sequence[int] = ()
    """The tokens that it was drawn from, if top-p or top-k left out the others."""


class Generation:
    """Collects a completion's tokens and decides where it ends, so that every engine ends it at the same token."""

    def __init__(
        self, prompt: ModelInput, params: SamplingParams, pinned_version: int | None, files: ModelFiles, context: int
    ) -> None:
        """Raises `ProblemError` if the model cannot reply to the prompt."""
        self.prompt = history_of(prompt)
        if fault := files.prompt_error(self.prompt, context):
            raise ProblemError(fault)
        self.pinned_version = pinned_version  # None follows the latest version.
        self.temperature = params.temperature
        self.truncation = Truncation.of(params)
        self.random = random.Random(params.seed)

        self.tokens_left = min(params.max_tokens or context, context - len(self.prompt))
        self.ignores_end_tokens = isinstance(params, UntilLength)
        end_tokens = frozenset() if self.ignores_end_tokens else files.end_tokens
        self.stop_tokens = end_tokens | {stop for stop in params.stops if not isinstance(stop, str)}
        self.stop_strings = [stop for stop in params.stops if isinstance(stop, str)]
        self.stop_reason: StopReason | None = None

        # A judge asks what logprobs these tokens have as the completion's first token.
        self.watched = list(params.watched) if isinstance(params, LogprobQuery) else []
        self.watched_logprobs: list[float] = []

        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._kept_sets: list[Sequence[int]] = []
        self._tokenizer = files.tokenizer

    def append(self, sampled: SampledToken, version: int) -> None:
        """Adds a sampled token, and sets `stop_reason` if it ends the completion."""
        self.tokens.append(sampled.token)
        self._logprobs.append(sampled.logprob)
        self._kept_sets.append(sampled.kept_set)
        self._versions.append(version)
        self.tokens_left -= 1
        if sampled.token in self.stop_tokens or any(map(self._has_just_written, self.stop_strings)):
            self.stop_reason = "stop"
        elif self.tokens_left == 0:
            self.stop_reason = "length"

    def completion(self, routes: Routes | None = None) -> Completion:
        stop_reason = self.stop_reason or "length"
        kept_sets = KeptSets.of(self._kept_sets) if self.truncation else None
        return Completion(
            self.tokens, self._logprobs, self._versions, stop_reason, self.watched_logprobs, routes, kept_sets
        )

    def _has_just_written(self, text: str) -> bool:
        # A token holds at least one byte. One more token is decoded, because some tokenizers drop a leading space.
        window = len(text.encode()) + 1
        return text in self._tokenizer.decode(self.tokens[-window:])
