"""Defines what both asyncrl and TRL are given: one config, and the same problems and reward."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from asyncrl.config import Config, load_config
from asyncrl.envs.builtin.arithmetic import Arithmetic
from asyncrl.envs.graders.numbers import last_number

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    arguments: list[str]  # of `asyncrl train`
    rows: list[dict]
    reward: Callable[[str, dict], float]

    @property
    def config(self) -> Config:
        return load_config(self.arguments[0], self.arguments[1:])


def is_right(completion: str, problem: dict) -> float:
    expected = last_number(str(problem["answer"]))
    return 1.0 if last_number(completion) == expected else 0.0


def is_right_and_varied(completion: str, problem: dict) -> float:
    """Adds the share of distinct words. It differs within nearly every group, so no group can be skipped."""
    words = completion.split()
    return is_right(completion, problem) + len(set(words)) / max(1, len(words))


def quickstart(seed: int = 0) -> Workload:
    sums, _ = asyncio.run(Arithmetic(None, 8, seed)())
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in sums.terms]
    return Workload(["arithmetic", f"seed={seed}", "eval.limit=0"], rows, is_right)


def gsm8k(file: Path) -> Workload:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    arguments = [
        "arithmetic",
        f"env.sums.kind={__file__}:is_right_and_varied",
        f"env.sums.data={file}",
        "env.sums.shuffle=false",
        "sampling.max_tokens=128",
        "eval.limit=0",
    ]
    return Workload(arguments, rows, is_right_and_varied)
