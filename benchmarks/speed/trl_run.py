"""TRL's `GRPOTrainer` on a workload. It writes a line a step, with the fields that asyncrl's metrics.jsonl has.

python -m benchmarks.speed.trl_run RUN_DIR quickstart|GSM8K_FILE [GRPOConfig key=JSON value ...]
"""

import json
import sys
import time
from pathlib import Path

import datasets
import peft
import transformers
import trl

from benchmarks.speed import workloads

# The fastest that were found on two cores: see docs/speed.md.
BEST = {
    "bf16": False,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 8,
    "cache_implementation": "static",
    "disable_dropout": True,
}


class Lines(transformers.TrainerCallback):
    def __init__(self, file: Path, replies: int) -> None:
        self._file, self._replies = file, replies

    def on_train_begin(self, *_, **__) -> None:
        self._began = time.monotonic()

    def on_log(self, args, state, control, logs, **_) -> None:
        if "reward" in logs:
            length = logs["completions/mean_length"]
            line = {"step": state.global_step, "elapsed": time.monotonic() - self._began, "reward": logs["reward"]}
            line |= {"reply_tokens": length, "no_signal": logs["frac_reward_zero_std"] * self._replies / 8}
            with self._file.open("a") as file:
                print(json.dumps(line), file=file)


def train(folder: Path, workload: workloads.Workload, changes: dict) -> None:
    config, settings = workload.config, BEST | changes
    replies = config.groups_per_step * config.group_size

    def reward(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [workload.reward(reply[0]["content"], {"answer": each}) for reply, each in pairs]

    ours = {
        "max_steps": config.steps,
        "seed": config.seed,
        "num_generations": config.group_size,
        "gradient_accumulation_steps": replies // settings["per_device_train_batch_size"],
        "max_completion_length": config.sampling.max_tokens,
        "temperature": config.sampling.temperature,
        "learning_rate": config.optimizer.learning_rate,
        "lr_scheduler_type": config.optimizer.schedule,
        "adam_beta2": config.optimizer.beta2,
        "model_init_kwargs": {"dtype": "float32"},
        "shuffle_dataset": False,
    }
    quiet = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in workload.rows
    ]
    folder.mkdir(exist_ok=True)
    trl.GRPOTrainer(
        config.model,
        reward,
        trl.GRPOConfig(str(folder), **ours | quiet | settings),
        datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear"),
        callbacks=[Lines(folder / "metrics.jsonl", replies)],
    ).train()


if __name__ == "__main__":
    run_dir, name, *pairs = sys.argv[1:]
    chosen = workloads.quickstart() if name == "quickstart" else workloads.gsm8k(Path(name))
    train(Path(run_dir), chosen, {key: json.loads(value) for key, value in (pair.split("=", 1) for pair in pairs)})
