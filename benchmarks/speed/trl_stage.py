"""Runs TRL's `SFTTrainer` or `DPOTrainer` for an epoch, and writes a line a step, as asyncrl does.

python -m benchmarks.speed.trl_stage RUN_DIR sft|dpo ROWS.jsonl BATCH ROWS_A_PASS
"""

import json
import sys
import time
from pathlib import Path

import datasets
import peft
import transformers
import trl

from asyncrl.runtime.heap import limit_cpu_kernel_caches, reuse_freed_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class StepTimeWriter(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args, state, control, **_) -> None:
        with Path(args.output_dir, "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": state.global_step, "elapsed": time.monotonic() - self._began}), file=file)


def as_conversations(row: dict) -> dict:
    """Returns the row in TRL's conversational format."""
    converted = {}
    for field, text in row.items():
        role = "user" if field == "prompt" else "assistant"
        converted[field] = [{"role": role, "content": text}]
    return converted


def main(folder: str, stage: str, data: str, batch_size: str, microbatch_size: str) -> None:
    # TRL gets the memory settings that asyncrl runs with, so that they do not count as asyncrl's speed.
    limit_cpu_kernel_caches()
    reuse_freed_memory()
    rows = [as_conversations(json.loads(line)) for line in Path(data).read_text().splitlines()]
    trainers = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}
    trainer_class, config_class = trainers[stage]
    config = config_class(
        folder,
        per_device_train_batch_size=int(microbatch_size),
        gradient_accumulation_steps=int(batch_size) // int(microbatch_size),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = trainer_class(
        MODEL,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[StepTimeWriter()],
    )
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
