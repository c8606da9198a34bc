"""The trainer's memory and time as a batch, or its replies, grow tenfold. Each case has a process of its own.

python -m benchmarks.long_sequences
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from asyncrl.algorithms.losses import LOSSES
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.heap import reuse_freed_memory
from tests.groups import make_datum
from tests.tiny import make_trainer, save_model

SMALL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 8, "max_position_embeddings": 16384}
PROMPT = 300


def measure(model: str, groups: int, replies: int, length: int, pack_tokens: int | None) -> tuple[float, float]:
    """Megabytes above the peak of a pass on a few tokens, and seconds."""
    reuse_freed_memory()
    trainer, chance = make_trainer(ModelFiles(model), pack_tokens=pack_tokens), np.random.default_rng(0)
    prompts = chance.integers(2, 250, (groups, PROMPT))
    data = [make_datum(prompt, chance.integers(2, 250, length)) for prompt in prompts for _ in range(replies)]
    trainer.forward_backward([make_datum([2, 3], [4])], LOSSES["cispo"], 1)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    trainer.forward_backward(data, LOSSES["cispo"], 1)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3, time.monotonic() - began


if __name__ == "__main__":
    cases = {
        "8 and 80 groups of 8 replies of 60 tokens": [(groups, 8, 60, None) for groups in (8, 80)],
        "2 replies of 800 and 8,000 tokens": [(1, 2, length, None) for length in (800, 8000)],
        "The same as one tree, with every activation kept": [(1, 2, length, 10**5) for length in (800, 8000)],
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.tiny"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        save_model(folder, **SMALL)
        for name, pair in cases.items():
            (memory, seconds), (more, longer) = (fresh.submit(measure, folder, *each).result() for each in pair)
            print(f"{name}: {memory:.0f} and {more:.0f} MB ({more / memory:.2f}×); time {longer / seconds:.1f}×")
