"""The embedded engine's scheduler, which does continuous batching.

Between two decode steps, new requests join, finished ones leave, and the weights may change. The model runs in one
thread, and a step there touches only what it is handed. Everything else happens on the event loop.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.engines import PromptAlternatives
from asyncrl.engines.embedded.caches import NewTokens, TreeCache, choose_cache
from asyncrl.engines.embedded.decode_graphs import DecodeGraphs
from asyncrl.engines.embedded.decoding import draw
from asyncrl.engines.embedded.graph_trial import enable_decode_graphs
from asyncrl.engines.embedded.int8 import use_int8
from asyncrl.engines.embedded.lora import LoraSwitch, LoraWeights
from asyncrl.engines.embedded.mixed_adapters import enable_mixed_adapters, extend_together
from asyncrl.engines.generation import Generation
from asyncrl.engines.utilization import IdleClock, saturation
from asyncrl.images.chunks import images_in
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.models.whole_trees import hidden_of_rows
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

T = TypeVar("T")

_LOGITS_CHUNK_TOKENS = 128  # `logprobs` holds the logits of this many tokens at once.


class EmbeddedEngine:
    """An `Engine` that runs the model in this process."""

    def __init__(
        self,
        files: ModelFiles,
        dtype: str,
        device: torch.device,
        lora: Lora | None,
        max_sequences: int,
        quantisation: Literal["int8"] | None = None,
    ) -> None:
        """Loads the model. Without `lora` the engine takes no adapters, and samples only from the base model."""
        self.context = files.context
        self.retries = 0
        self.saturation = saturation(device.type == "cpu", max_sequences)
        self._files = files
        self._max_sequences = max_sequences

        self._base_model = BaseModel(files, dtype, device, takes_adapter=lora is not None)
        self._cache = choose_cache(self._base_model)
        if quantisation:
            use_int8(self._base_model)
        self._lora = LoraSwitch(self._base_model, AdapterSpec(files, lora) if lora else None)
        if enable_decode_graphs(self._base_model, self._lora):
            self._cache = TreeCache(self._base_model, DecodeGraphs(self._base_model, self._lora))
        self._versions: dict[int, LoraWeights] = {BASE_VERSION: LoraWeights()}

        self._requests: dict[Generation, asyncio.Future[Completion]] = {}  # Oldest first.
        self._has_requests = asyncio.Event()
        self._image_lock = asyncio.Lock()
        self._model_thread = ThreadPoolExecutor(1, "engine")  # Slow graders could fill asyncio's shared pool.
        self._idle_clock = IdleClock()

    @property
    def idle_seconds(self) -> float:
        return self._idle_clock.seconds

    @property
    def failed_fast_paths(self) -> int:
        return len(self._base_model.fast_paths.failed)

    async def run(self) -> None:
        with self._model_thread:
            while True:
                self._remove_finished()
                if self._requests:
                    await self._in_model_thread(self._step, self._schedule(), dict(self._versions))
                else:
                    self._has_requests.clear()
                    await self._has_requests.wait()

    async def ready(self, context: int) -> None:
        """Returns at once: the constructor loaded the model, and the engine takes the model's whole context."""

    async def load(self, version: int, adapter: Adapter, lora: Lora | None = None) -> None:
        """Adds a policy version. Never reuse a version for other weights: the KV cache outlasts requests."""
        spec = AdapterSpec(self._files, lora) if lora else None
        self._versions[version] = await asyncio.to_thread(self._lora.prepare, adapter, spec)

    async def unload(self, version: int) -> None:
        del self._versions[version]

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        if version is not None and version not in self._versions:
            raise LookupError(f"version {version} is not loaded")
        with self._idle_clock.busy():
            prompt = await self._files.images.measure_async(prompt)
            generation = Generation(prompt, params, version, self._files, self.context)
            await self._encode_images(generation.prompt)
            completion = asyncio.Future[Completion]()
            self._requests[generation] = completion
            self._has_requests.set()
            return await completion

    async def logprobs(self, tokens: ModelInput, version: int, start: int = 1) -> list[float]:
        token_ids = await self._tokens_to_score(tokens)
        return await self._in_model_thread(self._compute_logprobs, token_ids, self._versions[version], start)

    async def alternatives(
        self, tokens: ModelInput, version: int, top_k: int, watched: Sequence[int]
    ) -> PromptAlternatives:
        token_ids = await self._tokens_to_score(tokens)
        weights = self._versions[version]
        return await self._in_model_thread(self._compute_alternatives, token_ids, weights, top_k, list(watched))

    async def _tokens_to_score(self, tokens: ModelInput) -> list[int]:
        tokens = await self._files.images.measure_async(tokens)
        token_ids = tokens.to_ints()
        # No completion follows, so the tokens may fill the whole context.
        if len(token_ids) > self.context:
            raise ProblemError(f"{len(token_ids)} tokens cannot be scored in a context of {self.context}.")
        if fault := self._files.prompt_error(token_ids, self.context + 1):
            raise ProblemError(fault)
        return token_ids

    def _schedule(self) -> dict[int, list[Generation]]:
        """Returns the next step's generations, which are the oldest ones, in a batch for each policy version."""
        latest = max(self._versions)
        batches: dict[int, list[Generation]] = {}
        for generation in islice(self._requests, self._max_sequences):
            version = latest if generation.pinned_version is None else generation.pinned_version
            batches.setdefault(version, []).append(generation)
        return batches

    @torch.inference_mode()
    def _step(self, batches: dict[int, list[Generation]], versions: dict[int, LoraWeights]) -> None:
        """Samples one token for each generation. A generation's first step is also its prefill."""
        tokens = {version: _new_tokens(generations) for version, generations in batches.items()}
        if len(batches) > 1 and isinstance(self._cache, TreeCache) and self._mixes_adapters:
            hidden, rows = extend_together(self._cache, self._lora, tokens, versions)
            self._append_drawn(hidden, rows, batches)
            return
        for version, generations in batches.items():
            with self._lora.using(versions[version]):
                hidden, rows = self._cache.extend(tokens[version], version)
            self._append_drawn(hidden, rows, {version: generations})

    @cached_property
    def _mixes_adapters(self) -> bool:
        """Whether several versions share a pass. The trial runs at the first step that has several."""
        return enable_mixed_adapters(self._base_model, self._lora)

    def _append_drawn(self, hidden: Tensor, rows: list[int], batches: dict[int, list[Generation]]) -> None:
        version_of = {generation: version for version, generations in batches.items() for generation in generations}
        drawn = draw(self._base_model.head(hidden), rows, list(version_of))
        for (generation, version), sampled in zip(version_of.items(), drawn, strict=True):
            generation.append(sampled, version)

    def _remove_finished(self) -> None:
        """Answers the requests that have ended, and frees the cache of those and of cancelled ones."""
        for generation, completion in list(self._requests.items()):
            if generation.stop_reason and not completion.done():
                completion.set_result(generation.completion(self._cache.routes(generation)))
            if completion.done():
                self._cache.release(generation)
                del self._requests[generation]

    async def _encode_images(self, prompt: Sequence[int]) -> None:
        """Runs the vision encoder on the prompt's new images, one at a time between decode steps.

        Running completions therefore go on, and a bad image fails its own request instead of the engine.
        """
        vision = self._base_model.vision
        for image in images_in(prompt):
            if vision.has(image):
                continue
            async with self._image_lock:
                if not vision.has(image):  # Another request may have encoded it meanwhile.
                    await self._in_model_thread(vision.encoded, image)

    @torch.inference_mode()
    def _compute_logprobs(self, tokens: list[int], weights: LoraWeights, start: int = 1) -> list[float]:
        targets_T = torch.tensor(tokens[start:], device=self._base_model.device)
        targets_T = targets_T.clamp(min=0)  # An image's tokens are negative.
        logprobs: list[float] = []
        chunks = zip(self._vocab_logprobs(tokens, weights, start), targets_T.split(_LOGITS_CHUNK_TOKENS), strict=True)
        for logprobs_T_V, targets in chunks:
            logprobs += logprobs_T_V.gather(1, targets.long()[:, None])[:, 0].tolist()
        return logprobs

    @torch.inference_mode()
    def _compute_alternatives(
        self, tokens: list[int], weights: LoraWeights, top_k: int, watched: list[int]
    ) -> PromptAlternatives:
        chunks = []
        for logprobs_T_V in self._vocab_logprobs(tokens, weights, start=1):
            top = logprobs_T_V.topk(top_k)
            chunks.append((top.indices.int(), top.values, logprobs_T_V[:, watched]))
        return PromptAlternatives(*(torch.cat(parts).cpu().numpy() for parts in zip(*chunks, strict=True)))

    def _vocab_logprobs(self, tokens: list[int], weights: LoraWeights, start: int) -> Iterator[Tensor]:
        """Yields the whole distribution of each token from index `start` on, in chunks."""
        tokens_T = torch.tensor(tokens, device=self._base_model.device)
        with self._lora.using(weights):
            images = self._base_model.vision.for_sequence(tokens)
            hidden_T_H = hidden_of_rows(self._base_model, tokens_T[None], images)[start - 1 : -1]
        for hidden in hidden_T_H.split(_LOGITS_CHUNK_TOKENS):
            yield self._base_model.head(hidden).log_softmax(1)

    def _in_model_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._model_thread.submit(function, *arguments))


def _new_tokens(generations: Sequence[Generation]) -> NewTokens:
    """Returns what each generation's cache lacks: its last token, or at its first step its prompt."""
    return {generation: generation.tokens[-1:] or generation.prompt for generation in generations}
