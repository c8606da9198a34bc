"""Trains for three steps with `asyncrl train`, as a user would: a learner, a worker and the embedded engine."""

import json
import signal
import subprocess
import sys
from pathlib import Path

STEPS = 3
GROUPS_PER_STEP = 2
CONFIG = """
model = {model}
run_dir = "run"
steps = {steps}
groups_per_step = {groups_per_step}
group_size = 4
max_lag = 0
[env.noise]
kind = "reward.py:reward"
data = "train.jsonl"
[lora]
rank = 4
[optimizer]
learning_rate = 1e-5
[sampling]
max_tokens = 32
[rollout]
engine = "torch"
[learner]
listen = "tcp://127.0.0.1:*"
"""
# A random model would earn the same real reward on every reply, and a group of equal rewards is not trained on.
REWARD = """
import random

def reward(completion):
    return random.random()
"""


def print_logs(run: Path) -> None:
    """Prints the end of each log, since the run folder is deleted with the model."""
    for log in sorted(run.glob("logs/*")):
        tail = log.read_text(errors="replace")[-3000:]
        print(f"The end of {log.name}:\n{tail}")


def main(model: Path, folder: Path) -> None:
    folder.mkdir()
    config = folder / "config.toml"
    config.write_text(CONFIG.format(model=json.dumps(str(model)), steps=STEPS, groups_per_step=GROUPS_PER_STEP))
    (folder / "reward.py").write_text(REWARD)
    rows = [json.dumps({"prompt": f"Say {number}."}) for number in range(20)]
    (folder / "train.jsonl").write_text("\n".join(rows) + "\n")

    signal.signal(signal.SIGABRT, signal.default_int_handler)  # The runner sends it at the time limit.
    try:
        status = subprocess.run([sys.executable, "-m", "asyncrl", "train", config], check=False).returncode
    except KeyboardInterrupt:
        print_logs(folder / "run")
        sys.exit("`asyncrl train` was interrupted.")
    if status != 0:
        print_logs(folder / "run")
        sys.exit(f"`asyncrl train` exited with status {status}.")
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines]
    trained = [step["trained"] for step in steps]
    if trained != [GROUPS_PER_STEP] * STEPS:
        sys.exit(f"The steps trained on {trained} groups, where {STEPS} steps of {GROUPS_PER_STEP} were expected.")
    gap = max(step["logprob_gap"] for step in steps)
    print(f"It took {STEPS} steps, with a logprob gap of at most {gap:.2g}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
