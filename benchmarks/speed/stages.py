"""Compares `asyncrl sft` and `dpo` with TRL's trainers, on the same rows in the same order.

python -m benchmarks.speed.stages SELF_INSTRUCT.jsonl PANDALM.json [TRL's rows a pass ...]
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.preferences import pandalm_pairs
from benchmarks.speed.runs import measure, new_folder
from benchmarks.speed.workloads import MODEL

STEPS = 4
BATCH_SIZE = 8
MAX_CHARACTERS = 1500  # so that neither side cuts a row
CONFIG = f"""
model = "{MODEL}"
data = "rows.jsonl"
run_dir = "run"
batch_size = {BATCH_SIZE}
lora.rank = 16
held_out = 0
shuffle = false
dtype = "float32"
"""


def choose_rows(rows: list[dict]) -> list[dict]:
    """Returns as many of the short rows as the steps need, evenly spaced."""
    short = [row for row in rows if len(json.dumps(row)) < MAX_CHARACTERS]
    count = STEPS * BATCH_SIZE
    return short[:: len(short) // count][:count]


def compare(stage: str, rows: list[dict], microbatch_sizes: Sequence[str]) -> None:
    folder = new_folder()
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in choose_rows(rows)))
    (folder / "config.toml").write_text(CONFIG)
    our_run = measure(["asyncrl", stage, str(folder / "config.toml")], folder)
    our_seconds = our_run.step_seconds(STEPS)
    tokens = our_run.mean("computed_tokens", STEPS)
    print(f"{stage}, asyncrl: {our_seconds:.1f} s a step, {tokens:.0f} tokens, {our_run.peak_gb:.2f} GB")

    for size in microbatch_sizes:
        folder = new_folder()
        arguments = [str(folder / "run"), stage, str(data), str(BATCH_SIZE), size]
        trl_run = measure(["benchmarks.speed.trl_stage", *arguments], folder)
        trl_seconds = trl_run.step_seconds(STEPS)
        print(
            f"{stage}, TRL with {size} a pass: {trl_seconds:.1f} s a step, {trl_run.peak_gb:.2f} GB. asyncrl has "
            f"{trl_seconds / our_seconds:.2f}× the speed in {our_run.peak_gb / trl_run.peak_gb:.0%} the memory",
            flush=True,
        )


def self_instruct_chats(file: Path) -> list[dict]:
    chats = []
    for task in map(json.loads, file.read_text().splitlines()):
        for instance in task["instances"]:
            prompt = f"{task['instruction']}\n\n{instance['input']}".strip()
            chats.append({"prompt": prompt, "completion": instance["output"]})
    return chats


def main(self_instruct: str, pandalm: str, *microbatch_sizes: str) -> None:
    sizes = microbatch_sizes or ("1", "8")
    compare("sft", self_instruct_chats(Path(self_instruct)), sizes)
    compare("dpo", pandalm_pairs(Path(pandalm)), sizes)


if __name__ == "__main__":
    main(*sys.argv[1:])
