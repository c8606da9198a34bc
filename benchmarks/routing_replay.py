"""Measures the logprob gap of a mixture of experts whose sampler is noisy, with routing replay and without.

python -m benchmarks.routing_replay [MODEL]    a hub model or a folder; without one, a tiny model of each family

The sampler's routers get Gaussian noise on their inputs, as rounding or stale weights would give them. It is relative
to each input's size. The learner has no noise.
"""

import asyncio
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asyncrl.algorithms.losses import LOSSES
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.rendering.renderer import Renderer
from asyncrl.training.trainer import Trainer
from asyncrl.types import Completion, ModelInput, SamplingParams
from benchmarks.harness.families import FAMILIES, save_family_model
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import CPU, LORA

NOISE = 0.02
REPLIES = 8
MAX_TOKENS = 32


class Gaps(NamedTuple):
    """The mean of |learner's logprob - sampler's logprob| in nats a token, and the share of routes that flipped."""

    with_replay: float
    without_replay: float
    route_mismatch: float


async def sample_with_noise(files: ModelFiles, prompt: ModelInput, noise: float) -> list[Completion]:
    engine = EmbeddedEngine(files, "float32", CPU, None, REPLIES)
    generator = torch.Generator().manual_seed(0)

    def add_noise(router: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        (hidden,) = inputs
        return hidden * (1 + noise * torch.randn(hidden.shape, generator=generator))

    for router in engine._base_model.mixture.router_modules:
        router.register_forward_pre_hook(add_noise)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(engine.run())
        sample = partial(engine.sample, prompt)
        completions = await asyncio.gather(*(sample(SamplingParams(MAX_TOKENS, seed=seed)) for seed in range(REPLIES)))
        serving.cancel()
    return completions


async def measure(files: ModelFiles, noise: float = NOISE) -> Gaps:
    prompt = Renderer.of(files).build_generation_prompt([{"role": "user", "content": "Tell me a short story."}])
    completions = await sample_with_noise(files, prompt, noise)
    sampled = np.concatenate([completion.logprobs for completion in completions])
    plain = [make_datum(prompt.to_ints(), completion.tokens) for completion in completions]
    routed = [replace(datum, routes=each.routes) for datum, each in zip(plain, completions, strict=True)]

    def gap(logprobs_D: list[np.ndarray]) -> float:
        computed = np.concatenate([logprobs[prompt.length - 1 :] for logprobs in logprobs_D])
        return float(np.abs(computed - sampled).mean())

    trainer = Trainer(files, LORA, "float32", CPU, seed=0)
    result = trainer.forward_backward(routed, LOSSES["importance_sampling"], 1)
    return Gaps(gap(result.logprobs_D), gap(trainer.forward(plain)), result.changed_routes / result.replayed_routes)


def show(name: str, files: ModelFiles) -> None:
    gaps = asyncio.run(measure(files))
    print(
        f"{name}: {gaps.route_mismatch:.1%} of the routes flipped. "
        f"The gap is {gaps.without_replay:.4f} without replay, and {gaps.with_replay:.4f} with it."
    )


def main(model: str = "") -> None:
    if model:
        show(model, ModelFiles(model))
        return
    with tempfile.TemporaryDirectory() as folder:
        for family in FAMILIES:
            files = ModelFiles(str(save_family_model(Path(folder, family), family)))
            if layout_of(files).experts:
                show(family, files)


if __name__ == "__main__":
    main(*sys.argv[1:])
