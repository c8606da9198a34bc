"""The sampler and the trainer, each alone on one core: beside `generate`, and beside the core's matrix throughput.

    python -m benchmarks.speed.sides GSM8K.jsonl

The work that is counted is the least that the replies need: the base model's matrices, once for each distinct prefix.
"""

import asyncio
import random
import sys
import time
from pathlib import Path

import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.training.trainer import Trainer
from asyncrl.types import ModelInput, SamplingParams
from benchmarks.speed import workloads
from tests.groups import make_datum

CPU, LORA, GROUP = torch.device("cpu"), Lora(rank=16), 8


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def matrix_throughput() -> float:
    a, b = torch.randn(1024, 1536), torch.randn(1536, 1536)
    return 2 * a.numel() * len(b) / min(timed(lambda: a @ b)[1] for _ in range(20))


def work(files: ModelFiles, prompts: list, replies: list) -> float:
    """The operations of one forward pass. A backward pass takes as many, because the base model is frozen."""
    pairs = list(zip(prompts, replies, strict=True))
    nodes = {tuple((p + r)[:end]) for p, r in pairs for end in range(1, len(p + r))}
    scored = {tuple(p + r[:end]) for p, r in pairs for end in range(len(r))}
    body = sum(inputs * outputs for inputs, outputs in ModelLayout(files).linear.values())
    return 2 * (len(nodes) * body + len(scored) * files.vocab_size * files.config.hidden_size)


async def sample(engine: EmbeddedEngine, prompts: list, limits: list[int]) -> list[list[int]]:
    requests = enumerate(zip(prompts, limits, strict=True))
    replies = await asyncio.gather(
        *(engine.sample(ModelInput.from_ints(prompt), SamplingParams(limit, seed=n)) for n, (prompt, limit) in requests)
    )
    return [list(reply.tokens) for reply in replies]


def generate(files: ModelFiles, prompts: list, limits: list[int]) -> float:
    """Tokens a second, in one batch and without an adapter, as if it were merged."""
    model = transformers.AutoModelForCausalLM.from_pretrained(files.weights_folder, dtype=torch.float32)
    batch = files.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    output, seconds = timed(lambda: model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=max(limits)))
    replies = [row[:limit] for row, limit in zip(output[:, batch.input_ids.shape[1] :].tolist(), limits, strict=True)]
    ends = [next((n + 1 for n, token in enumerate(row) if token in files.end_tokens), len(row)) for row in replies]
    return sum(ends) / seconds


async def main(sums: list[dict], gsm8k: list[dict]) -> None:
    torch.set_num_threads(1)
    files, peak, chance = ModelFiles(workloads.MODEL), matrix_throughput(), random.Random(0)
    print(f"One core multiplies large float32 matrices at {peak / 1e9:.0f} GFLOP/s.")
    trainer, engine = Trainer(files, LORA, "float32", CPU, 0), EmbeddedEngine(files, "float32", CPU, LORA, 64)
    trainer._lanes, serving = 1, asyncio.create_task(engine.run())
    await engine.load(1, trainer.snapshot())
    for name, rows, limit in (("Sums", sums[:8], lambda: 16), ("GSM8K", gsm8k[:4], lambda: chance.randint(16, 128))):
        chats = [[{"role": "user", "content": row["question"]}] for row in rows for _ in range(GROUP)]
        prompts = files.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        limits, began = [limit() for _ in prompts], time.perf_counter()
        replies = await sample(engine, prompts, limits)
        sampling, data = time.perf_counter() - began, list(map(make_datum, prompts, replies))
        training = timed(lambda data=data: trainer.forward_backward(data, LOSSES["cispo"], 1))[1]
        speed, operations = sum(map(len, replies)) / sampling, work(files, prompts, replies)
        print(
            f"{name}: {speed:.0f} tokens/s, {speed / generate(files, prompts, limits):.2f}× `generate`. "
            f"Sampling takes {sampling:.1f} s, at {operations / sampling / peak:.0%} of the throughput; "
            f"training {training:.1f} s, at {2 * operations / training / peak:.0%}."
        )
    serving.cancel()


if __name__ == "__main__":
    asyncio.run(main(workloads.quickstart().rows, workloads.gsm8k(Path(sys.argv[1])).rows))
