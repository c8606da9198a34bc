"""Runs TRL's `GRPOTrainer` on a workload, and writes a line a step with the fields of asyncrl's metrics.jsonl.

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

from asyncrl.config import Config
from asyncrl.runtime.heap import limit_cpu_kernel_caches, reuse_freed_memory
from benchmarks.speed import workloads

# These are the fastest settings that were found on two cores: see docs/results.md. The caller sets the precision.
FASTEST = {
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 4,
    "cache_implementation": "static",
    "disable_dropout": True,
}
QUIET = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}


class MetricsWriter(transformers.TrainerCallback):
    def __init__(self, file: Path, groups_per_step: int) -> None:
        self._file = file
        self._groups_per_step = groups_per_step

    def on_train_begin(self, *_, **__) -> None:
        self._began = time.monotonic()

    def on_log(self, args, state, control, logs, **_) -> None:
        if "reward" not in logs:
            return
        line = {
            "step": state.global_step,
            "elapsed": time.monotonic() - self._began,
            "reward": logs["reward"],
            "reply_tokens": logs["completions/mean_length"],
            "no_signal": logs["frac_reward_zero_std"] * self._groups_per_step,
        }
        with self._file.open("a") as file:
            print(json.dumps(line), file=file)


def matching_settings(config: Config, microbatch_size: int) -> dict:
    """Returns the settings of `GRPOConfig` that mean what asyncrl's config does."""
    return {
        "max_steps": config.steps,
        "seed": config.seed,
        "num_generations": config.group_size,
        "gradient_accumulation_steps": config.groups_per_step * config.group_size // microbatch_size,
        "max_completion_length": config.sampling.max_tokens,
        "temperature": config.sampling.temperature,
        "learning_rate": config.optimizer.learning_rate,
        "lr_scheduler_type": config.optimizer.schedule,
        "adam_beta2": config.optimizer.beta2,
        "model_init_kwargs": {"dtype": "float32"},
        "shuffle_dataset": False,
    }


def train(folder: Path, workload: workloads.Workload, changes: dict) -> None:
    def reward(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [workload.reward(reply[0]["content"], {"answer": expected}) for reply, expected in pairs]

    # TRL gets the memory settings that asyncrl runs with, so that they do not count as asyncrl's speed.
    limit_cpu_kernel_caches()
    reuse_freed_memory()
    config = workload.config
    chosen = FASTEST | changes
    settings = matching_settings(config, chosen["per_device_train_batch_size"]) | QUIET | chosen
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in workload.rows
    ]
    folder.mkdir(exist_ok=True)
    trainer = trl.GRPOTrainer(
        config.model,
        reward,
        trl.GRPOConfig(str(folder), **settings),
        datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear"),
        callbacks=[MetricsWriter(folder / "metrics.jsonl", config.groups_per_step)],
    )
    trainer.train()


def main(run_dir: str, name: str, *overrides: str) -> None:
    workload = workloads.quickstart() if name == "quickstart" else workloads.gsm8k(Path(name))
    changes = {}
    for override in overrides:
        key, value = override.split("=", 1)
        changes[key] = json.loads(value)
    train(Path(run_dir), workload, changes)


if __name__ == "__main__":
    main(*sys.argv[1:])
