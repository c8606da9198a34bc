"""Times the embedded engine against transformers' `generate`, on the same groups with an adapter of rank 32."""

import asyncio
import sys
import time

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

from asyncrl.engines.embedded.engine import EmbeddedEngine
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.training.lora import new_parameters
from asyncrl.types import ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter
from benchmarks.gpu.random_model import DEVICE
from benchmarks.gpu.timing import DTYPE, LORA, ON_GPU

GROUPS = 16 if ON_GPU else 2
GROUP_SIZE = 8
PROMPT_TOKENS = 200
REPLY_TOKENS = 128 if ON_GPU else 8
ROUNDS = 3  # The last one is timed.


def make_prompts(vocab_size: int, seed: int) -> np.ndarray:
    distinct = np.random.default_rng(seed).integers(2, vocab_size, (GROUPS, PROMPT_TOKENS))
    return distinct.repeat(GROUP_SIZE, axis=0)


async def engine_rate(files: ModelFiles) -> float:
    """Returns the sampled tokens a second, prefill included."""
    engine = EmbeddedEngine(files, DTYPE, DEVICE, LORA, GROUPS * GROUP_SIZE)
    parameters = new_parameters(AdapterSpec(files, LORA).shapes, 0, torch.device("cpu"))
    await engine.load(1, Adapter(safetensors.torch.save({name: each.data for name, each in parameters.items()})))
    params = SamplingParams(REPLY_TOKENS)
    running = asyncio.create_task(engine.run())
    for seed in range(ROUNDS):
        prompts = [ModelInput.from_ints(prompt) for prompt in make_prompts(files.vocab_size, seed).tolist()]
        started = time.monotonic()
        completions = await asyncio.gather(*(engine.sample(prompt, params) for prompt in prompts))
        seconds = time.monotonic() - started
    running.cancel()
    return sum(len(completion.tokens) for completion in completions) / seconds


def generate_rate(files: ModelFiles) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(files.name, dtype=getattr(torch, DTYPE)).to(DEVICE)
    lora_config = peft.LoraConfig(r=LORA.rank, target_modules="all-linear")
    model = peft.get_peft_model(model, lora_config, autocast_adapter_dtype=False).eval()
    for seed in range(ROUNDS):
        prompts = torch.from_numpy(make_prompts(files.vocab_size, seed)).to(DEVICE)
        started = time.monotonic()
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
        seconds = time.monotonic() - started
    return tokens[:, PROMPT_TOKENS:].numel() / seconds


def main(model: str) -> None:
    files = ModelFiles(model)
    ours = asyncio.run(engine_rate(files))
    theirs = generate_rate(files)
    print(f"{ours:,.0f} tokens a second, which is {ours / theirs:.2f} times the {theirs:,.0f} of `generate`.")


if __name__ == "__main__":
    main(sys.argv[1])
