"""Measures the trainer's memory and time as a batch, or its replies, grow tenfold. Each case has its own process.

python -m benchmarks.long_sequences
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np

from asyncrl.algorithms.losses import LOSSES
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.heap import reuse_freed_memory
from benchmarks.harness.forking import FORK_SERVER
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import make_trainer, save_model

MODEL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 8, "max_position_embeddings": 16384}
PROMPT_TOKENS = 300


@dataclass(frozen=True)
class Batch:
    groups: int
    group_size: int
    reply_tokens: int
    pack_tokens: int | None = None


CASES = {
    "8 and 80 groups of 8 replies of 60 tokens": (Batch(8, 8, 60), Batch(80, 8, 60)),
    "2 replies of 800 and 8,000 tokens": (Batch(1, 2, 800), Batch(1, 2, 8000)),
    "The same as one tree, with every activation kept": (Batch(1, 2, 800, 10**5), Batch(1, 2, 8000, 10**5)),
}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure(model: str, batch: Batch) -> tuple[float, float]:
    """Returns the megabytes that the batch takes above the peak of a pass on a few tokens, and its seconds."""
    reuse_freed_memory()
    trainer = make_trainer(ModelFiles(model), pack_tokens=batch.pack_tokens)
    rng = np.random.default_rng(0)
    data = []
    for prompt in rng.integers(2, 250, (batch.groups, PROMPT_TOKENS)):
        for _ in range(batch.group_size):
            data.append(make_datum(prompt, rng.integers(2, 250, batch.reply_tokens)))

    trainer.forward_backward([make_datum([2, 3], [4])], LOSSES["cispo"], 1)
    peak_before = peak_mb()
    began = time.monotonic()
    trainer.forward_backward(data, LOSSES["cispo"], 1)
    return peak_mb() - peak_before, time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, FORK_SERVER, max_tasks_per_child=1) as pool:
        save_model(folder, **MODEL)
        for name, (small, large) in CASES.items():
            small_mb, small_seconds = pool.submit(measure, folder, small).result()
            large_mb, large_seconds = pool.submit(measure, folder, large).result()
            print(
                f"{name}: {small_mb:.0f} and {large_mb:.0f} MB ({large_mb / small_mb:.2f}×); "
                f"time {large_seconds / small_seconds:.1f}×"
            )


if __name__ == "__main__":
    main()
