"""What a worker samples from."""

from typing import Protocol

from asyncrl.types import Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter


class Engine(Protocol):
    """Tokens in, tokens out. Logprobs are those of the distribution sampled from: after temperature, uncut."""

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together. Known once it is ready."""

    @property
    def idle_seconds(self) -> float:
        """How long it has had nothing to sample, in all."""

    @property
    def retries(self) -> int:
        """How many calls have failed and were made again."""

    @property
    def saturation(self) -> int:
        """The number of requests at which it has no more to give."""

    async def run(self) -> None:
        """Serve requests until cancelled."""

    async def ready(self, context: int) -> None:
        """Wait until it can sample. It refuses if it has less context than this."""

    async def load(self, version: int, adapter: Adapter) -> None:
        """Add a version. The highest one loaded is the latest."""

    async def unload(self, version: int) -> None:
        """Drop a version that no request is pinned to."""

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        """Sample under one version, or with None under the latest, which may change between tokens."""

    async def logprobs(self, tokens: ModelInput, version: int) -> list[float]:
        """Of each token but the first, at temperature 1. Those of an image mean nothing."""
