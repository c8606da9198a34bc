"""Measures the sampler and the trainer, each alone on one core, against `generate` and the core's matrix throughput.

    python -m benchmarks.speed.sides GSM8K.jsonl

The work that is counted is the least that the replies need: the base model's matrices, once for each distinct prefix.
"""

import asyncio
import random
import sys
import time
import timeit
from pathlib import Path

import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.models.device import pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.training.trainer import Trainer
from asyncrl.types import ModelInput, SamplingParams
from benchmarks.harness.groups import make_datum
from benchmarks.speed import workloads

CPU = torch.device("cpu")
LORA = Lora(rank=16)
GROUP_SIZE = 8

Tokens = list[int]


def peak_flops(dtype: torch.dtype) -> float:
    """Returns the operations a second with which this core multiplies large matrices."""
    left = torch.randn(1024, 1536, dtype=dtype)
    right = torch.randn(1536, 1536, dtype=dtype)
    seconds = min(timeit.repeat(lambda: left @ right, number=1, repeat=20))
    return 2 * left.numel() * len(right) / seconds


def forward_operations(files: ModelFiles, prompts: list[Tokens], replies: list[Tokens]) -> float:
    """Returns the operations of one forward pass. A backward pass takes as many, because the base model is frozen."""
    prefixes = set()
    scored_prefixes = set()  # those whose next token is in a reply, so that they need logits
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = tuple(prompt + reply)
        prefixes.update(tokens[:end] for end in range(1, len(tokens)))
        scored_prefixes.update(tokens[:end] for end in range(len(prompt), len(tokens)))
    body_weights = sum(inputs * outputs for inputs, outputs in layout_of(files).linear.values())
    head_weights = files.vocab_size * files.config.hidden_size
    return 2 * (len(prefixes) * body_weights + len(scored_prefixes) * head_weights)


async def sample(engine: EmbeddedEngine, prompts: list[Tokens], limits: list[int]) -> list[Tokens]:
    requests = []
    for seed, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        requests.append(engine.sample(ModelInput.from_ints(prompt), SamplingParams(limit, seed=seed)))
    return [list(reply.tokens) for reply in await asyncio.gather(*requests)]


def generate_speed(files: ModelFiles, dtype: str, prompts: list[Tokens], limits: list[int]) -> float:
    """Returns the tokens a second of transformers' `generate`, in one batch and with no adapter, as if merged."""
    model = transformers.AutoModelForCausalLM.from_pretrained(files.weights_folder, dtype=dtype)
    batch = files.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    began = time.perf_counter()
    output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=max(limits))
    seconds = time.perf_counter() - began
    replies = output[:, batch.input_ids.shape[1] :].tolist()
    lengths = [_length_to_end(files, reply[:limit]) for reply, limit in zip(replies, limits, strict=True)]
    return sum(lengths) / seconds


def _length_to_end(files: ModelFiles, reply: Tokens) -> int:
    for length, token in enumerate(reply, 1):
        if token in files.end_tokens:
            return length
    return len(reply)


async def main(sums: list[dict], gsm8k: list[dict]) -> None:
    torch.set_num_threads(1)
    files = ModelFiles(workloads.MODEL)
    dtype = pick_dtype("auto", CPU, files.config)
    peak = peak_flops(getattr(torch, dtype))
    print(f"One core multiplies large {dtype} matrices at {peak / 1e9:.0f} GFLOP/s.")
    trainer = Trainer(files, LORA, dtype, CPU, 0)
    trainer._microbatch_threads = 1
    engine = EmbeddedEngine(files, dtype, CPU, LORA, 64)
    serving = asyncio.create_task(engine.run())
    await engine.load(1, trainer.snapshot())

    rng = random.Random(0)
    cases = (("Sums", sums[:8], lambda: 16), ("GSM8K", gsm8k[:4], lambda: rng.randint(16, 128)))
    for name, rows, draw_limit in cases:
        chats = [[{"role": "user", "content": row["question"]}] for row in rows for _ in range(GROUP_SIZE)]
        prompts = files.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        limits = [draw_limit() for _ in prompts]

        began = time.perf_counter()
        replies = await sample(engine, prompts, limits)
        sampling = time.perf_counter() - began

        data = list(map(make_datum, prompts, replies))
        began = time.perf_counter()
        trainer.forward_backward(data, LOSSES["cispo"], 1)
        training = time.perf_counter() - began

        speed = sum(map(len, replies)) / sampling
        operations = forward_operations(files, prompts, replies)
        print(
            f"{name}: {speed:.0f} tokens/s, {speed / generate_speed(files, dtype, prompts, limits):.2f}× `generate`. "
            f"Sampling takes {sampling:.1f} s, at {operations / sampling / peak:.0%} of the throughput; "
            f"training {training:.1f} s, at {2 * operations / training / peak:.0%}."
        )
    serving.cancel()


if __name__ == "__main__":
    asyncio.run(main(workloads.quickstart().rows, workloads.gsm8k(Path(sys.argv[1])).rows))
