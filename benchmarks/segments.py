"""Measures what it costs on SGLang to move running replies to newer weights, and how much staleness that saves.

    python benchmarks/segments.py [key=value ...]

Two groups sample long replies while new versions arrive, about four in a reply's time. Each segment length is compared
with whole replies on the same server.
"""

import asyncio
import sys
import time
from dataclasses import dataclass
from statistics import fmean

import torch

from asyncrl.config import load_config
from asyncrl.engines.sglang import SGLangEngine
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.training.trainer import Trainer
from asyncrl.types import ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

REPLY_TOKENS = 192
GROUP_SIZE = 4
ROUNDS = 2
WHOLE = 0
SEGMENT_TOKENS = (WHOLE, 96, 48, 16)
NEVER = 1e9  # seconds
QUESTIONS = ["Write a long essay on the history of sailing ships.", "Write a long essay on how glaciers shape valleys."]


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    mean_age: float  # how many versions old a token is when the replies are done


class UpdatingSampler:
    """Samples on an engine while it loads one adapter again and again, each time as a new version."""

    def __init__(self, engine: SGLangEngine, adapter: Adapter, prompts: list[ModelInput]) -> None:
        self._engine = engine
        self._adapter = adapter
        self._prompts = prompts
        self._last_requested = 0
        self._version = 0

    async def measure(self, segment_tokens: int, update_seconds: float) -> Result:
        self._engine.segment_tokens = segment_tokens
        await self._update()
        params = SamplingParams(REPLY_TOKENS, 0.7)
        async with asyncio.TaskGroup() as tasks:
            updating = tasks.create_task(self._keep_updating(update_seconds))
            began = time.monotonic()
            replies = await asyncio.gather(*(self._engine.sample(prompt, params) for prompt in self._prompts))
            updating.cancel()
        ages = [self._version - version for reply in replies for version in reply.versions]
        return Result(len(ages) / (time.monotonic() - began), fmean(ages))

    async def _keep_updating(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._update()

    async def _update(self) -> None:
        self._last_requested += 1  # The number of a cancelled update is not used again.
        await self._engine.load(self._last_requested, self._adapter)
        await self._engine.unload(self._version)
        self._version = self._last_requested


def print_table(results: dict[int, list[Result]]) -> None:
    baseline = fmean(result.tokens_per_second for result in results[WHOLE])
    print("segment_tokens  tokens/s  ratio  mean age")
    for segment_tokens, rounds in results.items():
        speed = fmean(result.tokens_per_second for result in rounds)
        age = fmean(result.mean_age for result in rounds)
        print(f"{segment_tokens:14}  {speed:8.1f}  {speed / baseline:5.2f}  {age:8.1f}")


async def main(*overrides: str) -> None:
    config = load_config("arithmetic", ["rollout.engine=sglang", "dtype=float32", *overrides])
    files = ModelFiles(config.model, config.revision)
    adapter = Trainer(files, config.lora, config.dtype, torch.device("cpu"), 0).snapshot(config.dtype)
    renderer = Renderer(files.tokenizer)
    prompts = [renderer.build_generation_prompt([{"role": "user", "content": text}]) for text in QUESTIONS]
    engine = SGLangEngine(config, files, "benchmark", print)
    sampler = UpdatingSampler(engine, adapter, prompts * GROUP_SIZE)

    results: dict[int, list[Result]] = {segment_tokens: [] for segment_tokens in SEGMENT_TOKENS}
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        await engine.ready(REPLY_TOKENS)
        undisturbed = await sampler.measure(WHOLE, NEVER)
        reply_seconds = REPLY_TOKENS * GROUP_SIZE * len(prompts) / undisturbed.tokens_per_second
        for segment_tokens in SEGMENT_TOKENS * ROUNDS:
            results[segment_tokens].append(await sampler.measure(segment_tokens, reply_seconds / 4.5))
        running.cancel()
    print_table(results)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
