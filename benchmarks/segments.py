"""What it costs on SGLang to move running replies to newer weights, and how much lag it saves.

    python benchmarks/segments.py [key=value ...]

Two groups sample long replies while new versions arrive, about four in a reply's time. Each setting is a ratio to
whole replies on the same server.
"""

import asyncio
import sys
import time
from itertools import count
from statistics import fmean

import torch

from asyncrl.config import load_config
from asyncrl.engines.sglang import SGLangEngine
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.training.trainer import Trainer
from asyncrl.types import SamplingParams

TOKENS, GROUP_SIZE, ROUNDS = 192, 4, 2
QUESTIONS = ["Write a long essay on the history of sailing ships.", "Write a long essay on how glaciers shape valleys."]


async def main() -> None:
    config = load_config("arithmetic", ["rollout.engine=sglang", "dtype=float32", *sys.argv[1:]])
    files = ModelFiles(config.model, config.revision)
    adapter = Trainer(files, config.lora, config.dtype, torch.device("cpu"), 0).snapshot(config.dtype)
    renderer, engine = Renderer(files.tokenizer), SGLangEngine(config, files, "benchmark", print)
    prompts = [renderer.build_generation_prompt([{"role": "user", "content": text}]) for text in QUESTIONS]
    versions, latest = count(1), 0

    async def update() -> None:
        nonlocal latest
        await engine.load(version := next(versions), adapter)
        await engine.unload(latest)
        latest = version

    async def keep_updating(seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await update()

    async def measure(segment_tokens: int, update_seconds: float) -> tuple[float, float]:
        """Tokens a second, and how many versions old a token is when the replies are done."""
        engine.segment_tokens = segment_tokens
        await update()
        async with asyncio.TaskGroup() as tasks:
            updating, began = tasks.create_task(keep_updating(update_seconds)), time.monotonic()
            replies = await asyncio.gather(
                *(engine.sample(p, SamplingParams(TOKENS, 0.7)) for p in prompts * GROUP_SIZE)
            )
            updating.cancel()
        ages = [latest - version for reply in replies for version in reply.versions]
        return len(ages) / (time.monotonic() - began), fmean(ages)

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        await engine.ready(TOKENS)
        speed, _ = await measure(0, 1e9)
        period = TOKENS * GROUP_SIZE * len(prompts) / speed / 4.5
        results: dict[int, list[tuple[float, float]]] = {size: [] for size in (0, 96, 48, 16)}
        for size in [*results] * ROUNDS:
            results[size].append(await measure(size, period))
        running.cancel()
    whole = fmean(speed for speed, _ in results[0])
    print("segment_tokens  tokens/s  ratio  mean age")
    for size, rounds in results.items():
        speed, age = map(fmean, zip(*rounds, strict=True))
        print(f"{size:14}  {speed:8.1f}  {speed / whole:5.2f}  {age:8.1f}")


if __name__ == "__main__":
    asyncio.run(main())
