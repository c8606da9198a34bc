"""Inference engines, from which workers sample completions.

`Engine` is the interface. embedded/ implements it in this process, and sglang/ on an SGLang server. A worker gets its
engine from `open_engine` in choice.py. Everything that samples outside a run uses `open_policy` in policy.py.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from asyncrl.config.schema import Lora
from asyncrl.types import Completion, Floats, Ints, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter


class PromptAlternatives(NamedTuple):
    """What else could have stood at each position T of a prompt, from its second token on."""

    top_tokens_T_K: Ints
    """The K likeliest tokens, the likeliest first."""
    top_logprobs_T_K: Floats
    watched_logprobs_T_W: Floats
    """The logprobs of the W tokens that were asked for."""


class Engine(Protocol):
    """Samples tokens from a base model under any of several policy versions, each of which is a LoRA adapter.

    It takes and returns token ids, never text. Its logprobs are those of the distribution that was sampled from: after
    the temperature, top-k and top-p. `BASE_VERSION`, the model with no adapter, is always loaded. A version below it
    is a teacher's adapter, which is never the latest.
    """

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion may have together. It is known once `ready` returns."""

    @property
    def idle_seconds(self) -> float:
        """The total time for which the engine has had nothing to sample."""

    @property
    def retries(self) -> int:
        """The number of calls to a server that failed and were made again."""

    @property
    def failed_fast_paths(self) -> int:
        """The number of the model's fast paths that failed their trial, and are left off."""

    @property
    def saturation(self) -> int:
        """The number of concurrent requests beyond which the engine's throughput stops growing."""

    async def run(self) -> None:
        """Serves requests until it is cancelled. The other methods need it to be running."""

    async def ready(self, context: int) -> None:
        """Waits until the engine can sample. Raises `UserError` if it cannot take sequences of `context` tokens."""

    async def load(self, version: int, adapter: Adapter, lora: Lora | None = None) -> None:
        """Adds a policy version. The highest version that is loaded is the latest.

        `lora` is the adapter's shape, if it is not the engine's own. `takes_adapter` in choice.py says which fit.
        """

    async def unload(self, version: int) -> None:
        """Drops a policy version. No request may still be pinned to it."""

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        """Samples a completion, pinned to `version`. With None it follows the latest, which may change in mid-reply."""

    async def logprobs(self, tokens: ModelInput, version: int, start: int = 1) -> list[float]:
        """Returns the logprob of each token from index `start` on, at temperature 1. An image's mean nothing."""

    async def alternatives(
        self, tokens: ModelInput, version: int, top_k: int, watched: Sequence[int]
    ) -> PromptAlternatives:
        """Returns the `top_k` likeliest tokens at each position, and the logprobs there of the `watched` tokens."""
