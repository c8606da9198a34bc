"""`asyncrl sft` and `dpo` beside TRL's trainers, on the same rows in the same order.

python -m benchmarks.speed.stages SELF_INSTRUCT.jsonl PANDALM.json [TRL's rows a pass ...]
"""

import json
import sys
from pathlib import Path

from benchmarks.preferences import pandalm_pairs
from benchmarks.speed.runs import measure, new_folder
from benchmarks.speed.workloads import MODEL

STEPS, BATCH, LONGEST = 4, 8, 1500  # the last in characters, so that neither side cuts a row


def compare(stage: str, rows: list[dict], passes: list[str]) -> None:
    rows = [row for row in rows if len(json.dumps(row)) < LONGEST]
    rows = rows[:: len(rows) // (STEPS * BATCH)][: STEPS * BATCH]
    (data := (folder := new_folder()) / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = f'model = "{MODEL}"\ndata = "rows.jsonl"\nrun_dir = "run"\nbatch_size = {BATCH}\nlora.rank = 16\n'
    (folder / "config.toml").write_text(settings + 'held_out = 0\nshuffle = false\ndtype = "float32"')
    ours = measure(["asyncrl", stage, str(folder / "config.toml")], folder, lambda lines: False)
    tokens = sum(line["computed_tokens"] for line in ours.lines)
    print(f"{stage}, asyncrl: {ours.pace(STEPS):.1f} s a step, {tokens / STEPS:.0f} tokens, {ours.peak_gb:.2f} GB")
    for each in passes:
        command = [
            "benchmarks.speed.trl_stage",
            str((folder := new_folder()) / "run"),
            stage,
            str(data),
            str(BATCH),
            each,
        ]
        theirs = measure(command, folder, lambda lines: False)
        print(
            f"{stage}, TRL with {each} a pass: {theirs.pace(STEPS):.1f} s a step, {theirs.peak_gb:.2f} GB. asyncrl has "
            f"{theirs.pace(STEPS) / ours.pace(STEPS):.2f}× the speed in {ours.peak_gb / theirs.peak_gb:.0%} the memory",
            flush=True,
        )


if __name__ == "__main__":
    tasks, passes = map(json.loads, Path(sys.argv[1]).read_text().splitlines()), sys.argv[3:] or ["1", "8"]
    chats = [
        {"prompt": f"{task['instruction']}\n\n{each['input']}".strip(), "completion": each["output"]}
        for task in tasks
        for each in task["instances"]
    ]
    compare("sft", chats, passes)
    compare("dpo", pandalm_pairs(Path(sys.argv[2])), passes)
