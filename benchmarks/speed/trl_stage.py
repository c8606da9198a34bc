"""TRL's `SFTTrainer` or `DPOTrainer` for an epoch. It writes a line a step, as asyncrl does.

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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Lines(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args, state, control, **_) -> None:
        with Path(args.output_dir, "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": state.global_step, "elapsed": time.monotonic() - self._began}), file=file)


if __name__ == "__main__":
    folder, stage, data, batch, a_pass = sys.argv[1:]
    rows = [
        {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
        for row in map(json.loads, Path(data).read_text().splitlines())
    ]
    trainer, config = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[stage]
    settings = config(
        folder,
        per_device_train_batch_size=int(a_pass),
        gradient_accumulation_steps=int(batch) // int(a_pass),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        **{"bf16": False, "gradient_checkpointing": False, "use_cpu": True},
        **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True},
    )
    trainer(
        MODEL,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Lines()],
    ).train()
