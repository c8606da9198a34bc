"""Prints the share of the embedded engine's time that each part of a step takes, on the workload of decode_rate.py.

    python -m benchmarks.speed.decode_profile

It samples in bfloat16 on one core. It times a few functions itself, because a profiler would slow the small operators
far more than the large ones.
"""

import os
import time
from collections import Counter
from typing import Any

import torch

from asyncrl.engines.embedded import cached_attention, engine, lora
from asyncrl.runtime.heap import reuse_freed_memory
from benchmarks.speed import decode_rate, workloads
from benchmarks.speed.runs import processor

PARTS = {
    "The base model's products": (torch.nn.Linear, "forward"),
    "The adapter's products": (lora.LoraSwitch, "_add_to_output"),
    "Attention": (cached_attention.Blocks, "__call__"),
    "Drawing tokens": (engine, "draw"),
}
WHOLE = "The whole step"


def time_calls(owner: Any, attribute: str, seconds: Counter, name: str) -> None:
    """Adds the time of each later call of the attribute to `seconds[name]`."""
    function = getattr(owner, attribute)

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - began
        return result

    setattr(owner, attribute, timed)


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    reuse_freed_memory()
    print(f"One core of {processor()}.")
    seconds: Counter = Counter()
    time_calls(engine.EmbeddedEngine, "_step", seconds, WHOLE)
    for name, (owner, attribute) in PARTS.items():
        time_calls(owner, attribute, seconds, name)

    rate = decode_rate.measure(workloads.MODEL, "bfloat16", after_warm_up=seconds.clear)
    whole = seconds.pop(WHOLE)
    assert set(seconds) == set(PARTS), "the engine no longer calls one of the timed functions"
    print(f"{rate:.0f} tokens/s")
    for name, part in seconds.most_common():
        print(f"{name}: {part / whole:.0%}")
    print(f"Everything else: {1 - seconds.total() / whole:.0%}")


if __name__ == "__main__":
    main()
