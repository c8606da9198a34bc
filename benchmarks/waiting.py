"""One worker holds 1,000 episodes that wait on a slow tool, while another environment is trained through it.

    python -m benchmarks.waiting [async|plain]

The model is a tiny one that is built to call the tool. The pace of steps while all of them wait is compared with the
pace after they have gone, and a coroutine on the worker notes how late the event loop wakes it.
"""

import json
import statistics
import sys
import time
from itertools import pairwise

import torch
import transformers

from benchmarks.processes import new_project, processes
from tests.runs import Project, wait_until
from tests.tiny import make_tokenizer, save_model

GROUPS, SIZE = 125, 8
CODE = """
import asyncio, json, pathlib, random, threading, time

here, waiting, released, late = pathlib.Path(__file__).parent, [], threading.Event(), []

async def watch():
    global opened
    opened = asyncio.Event()
    while not (here / "release").exists():
        began, are_all = time.monotonic(), len(waiting) == 1000
        await asyncio.sleep(0.01)
        if are_all:
            late.append(time.monotonic() - began - 0.01)
            (here / "all waiting").touch()
    (here / "late.json").write_text(json.dumps(late))
    released.set(), opened.set()

async def setup(watches: bool = False):
    return watches and asyncio.create_task(watch())

def plain():
    def wait() -> str:
        waiting.append(1)
        return str(released.wait())
    return wait

async def wait() -> str:
    waiting.append(1)
    return str(await opened.wait())

wait_async, wait_plain = wait, plain()

async def reward(completion):
    return random.random()
"""


def save_caller(folder) -> None:
    """One token spells the whole call, and the last layer's bias points at it."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(['<tool_call>{"name": "wait"}</tool_call>'])
    save_model(folder, "gpt2", vocab_size=len(tokenizer), max_position_embeddings=512)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.transformer.ln_f.bias.copy_(100 * model.lm_head.weight[-1])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def hold(project: Project, kind: str, steps: int) -> str:
    save_caller(project.folder / "caller")
    project.write_code(CODE)
    project.write_rows([{"prompt": f"Wait {n}."} for n in range(GROUPS)], "slow.jsonl")
    project.write_rows([{"prompt": f"Say {n}."} for n in range(8 * steps + 200)])
    slow = f"kind={project.folder}/reward.py:reward", f"data={project.folder}/slow.jsonl", "weight=1000", "watches=true"
    slow += f'tools=["{project.folder}/reward.py:wait_{kind}"]', "sampling.max_turns=2"
    settings = f"model={project.folder}/caller", "steps=", "epochs=1", f"group_size={SIZE}", "sampling.max_tokens=1"
    settings += f"max_lag={GROUPS // 2 + 3}", "max_age=100000", "rollout.max_groups=160", "learner.lease_timeout=10"
    with processes(project, *settings, *(f"env.slow.{key}" for key in slow)) as start:
        learner, _ = start.learner(), start.worker()
        wait_until((project.folder / "all waiting").exists, 200)
        first, began = len(project.metrics()), time.monotonic()
        wait_until(lambda: len(project.metrics()) >= first + steps)
        (project.folder / "release").touch()
        held = time.monotonic() - began
        wait_until(lambda: not learner.is_alive(), 300)
    lines, rollouts = project.metrics(), project.rollouts()
    assert learner.exitcode == 0
    assert not any(line["lost"] or line["error"] or line["stale"] for line in lines)
    assert not any("env/slow/reward" in line for line in lines[: first + steps])
    assert [len(each["rewards"]) for each in rollouts if each["env"] == "slow"] == [SIZE] * GROUPS
    during, after = (
        statistics.median(b["elapsed"] - a["elapsed"] for a, b in pairwise(each))
        for each in (lines[first : first + steps], lines[-steps:])
    )
    late = sorted(json.loads((project.folder / "late.json").read_text()))
    return (
        f"{GROUPS * SIZE} episodes waited on one worker for {held:.1f} s, in which {steps} steps were taken at "
        f"{after / during:.2f} of their pace without them. No lease was lost. The worker's loop was late by "
        f"{1000 * late[len(late) * 99 // 100]:.0f} ms at the 99th percentile, and {1000 * late[-1]:.0f} ms at most."
    )


if __name__ == "__main__":
    print(hold(new_project("waiting"), sys.argv[1] if len(sys.argv) > 1 else "async", 300))
