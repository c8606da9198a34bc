"""A stage's project on disk, and its runs in this process."""

import asyncio
import json

from asyncrl.config.loading import load_as
from asyncrl.config.stages import STAGES
from asyncrl.datagen.command import write
from asyncrl.stages.service import make_plan, preflight, run_stage

CHATS = [{"prompt": f"Say {n}.", "completion": f"It is {n}" + "!" * (n % 4)} for n in range(12)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"yes {n}", "rejected": "no" + "?" * (n % 5)} for n in range(12)]
TRAINING = "batch_size = 4\nlora.rank = 4\noptimizer.learning_rate = 0.01\nlearner.metrics_port = 0\n"


class Staging:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model

    def write(self, rows, name="rows.jsonl"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return self.folder / name

    def config_file(self, stage):
        own = "" if stage in ("feedback", "constitutional") else TRAINING
        (file := self.folder / f"{stage}.toml").write_text(f'model = "{self.model}"\ndata = "rows.jsonl"\n{own}')
        return file

    def load(self, stage, *overrides, run=None):
        return load_as(
            STAGES[stage], str(self.config_file(stage)), [f"run_dir={self.folder / (run or stage)}", *overrides]
        )

    async def plan(self, stage, *overrides):
        return await make_plan(*preflight(self.load(stage, *overrides)), is_trial=True)

    async def run(self, stage, *overrides, run=None, stop=None):
        """Gives its lines of metrics."""
        await run_stage(self.load(stage, *overrides, run=run), stop or asyncio.Event())
        return self.lines(f"{run or stage}/metrics.jsonl")

    async def make(self, stage, *overrides):
        assert await write(self.load(stage, *overrides), asyncio.Event()) == 0

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().split("\n")[:-1]]

    def weights(self, run):
        return (self.folder / run / "adapter" / "adapter_model.safetensors").read_bytes()
