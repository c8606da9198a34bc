"""Times whole RL steps on one GPU, by `asyncrl train` and by TRL's `GRPOTrainer`. Each uses its own built-in sampler.

    python -m benchmarks.gpu.against_trl [1b|8b|tiny]

It needs trl. The model has random weights, so nearly every completion has the full length, on both sides.
"""

import json
import random
import string
import sys
from pathlib import Path

from benchmarks.speed.runs import MeasuredRun, measure, measure_asyncrl, new_folder
from benchmarks.speed.workloads import Workload

STEPS = 6
WARM_UP_STEPS = 3
GROUPS_PER_STEP = 16
PROMPT_CHARACTERS = 200
CONFIG = f"""
model = "model"
steps = {STEPS}
groups_per_step = {GROUPS_PER_STEP}
group_size = 8
lora.rank = 32
optimizer.learning_rate = 1e-6
sampling.max_tokens = 256
rollout.engine = "torch"
learner.listen = "tcp://127.0.0.1:*"
[env.noise]
kind = "reward.py:reward"
data = "train.jsonl"
"""
REWARD = "import random\ndef reward(completion): return random.random()"
TRL_SETTINGS = {"bf16": True, "use_cpu": False, "model_init_kwargs": {"dtype": "bfloat16"}}
TRL_SETTINGS |= {"per_device_train_batch_size": 16}
TRL_CACHES = {"its default cache": None, "a static cache": "static"}  # transformers compiles with a static one.


def questions() -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.digits, k=PROMPT_CHARACTERS)) for _ in range(2 * STEPS * GROUPS_PER_STEP)]


def train_with_trl(run: str, config: str, cache: str) -> None:
    from benchmarks.speed import trl_run

    rows = [{"question": question, "answer": ""} for question in questions()]
    workload = Workload([config], rows, lambda *_: random.random())
    trl_run.train(Path(run), workload, TRL_SETTINGS | {"cache_implementation": TRL_CACHES[cache]})


def report(name: str, run: MeasuredRun) -> float:
    seconds = run.step_seconds(STEPS, skip=WARM_UP_STEPS)
    print(f"{name}: {seconds:.2f} s a step, with completions of {run.mean('reply_tokens', STEPS):.0f} tokens.")
    return seconds


def main(size: str = "1b") -> None:
    folder = new_folder()
    measure(["benchmarks.gpu.random_model", str(folder / "model"), size], folder)
    config = folder / "config.toml"
    config.write_text(CONFIG)
    (folder / "reward.py").write_text(REWARD)
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": question}) + "\n" for question in questions()))

    # With no lag, both sides sample a step's groups and then train on them, so only their speed differs.
    ours = report("asyncrl, max_lag = 0", measure_asyncrl([str(config), "max_lag=0"]))
    for cache in TRL_CACHES:
        folder = new_folder()
        command = ["benchmarks.gpu.against_trl", "trl", str(folder / "run"), str(config), cache]
        theirs = report(f"TRL with {cache}", measure(command, folder))
        print(f"asyncrl is {theirs / ours:.2f} times as fast.", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["trl"]:
        train_with_trl(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
