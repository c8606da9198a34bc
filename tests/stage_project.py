"""Writes a stage's project to disk, and runs it in this process."""

import asyncio

from asyncrl.config.loading import load_as
from asyncrl.config.stages import STAGES
from asyncrl.datagen.command import write
from asyncrl.stages.service import make_plan, preflight, run_stage
from benchmarks.harness.runs import read_jsonl, write_jsonl

CHATS = [{"prompt": f"Say {n}.", "completion": f"It is {n}" + "!" * (n % 4)} for n in range(12)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"yes {n}", "rejected": "no" + "?" * (n % 5)} for n in range(12)]
TRAINING = "batch_size = 4\nlora.rank = 4\noptimizer.learning_rate = 0.01\nlearner.metrics_port = 0\n"
DATAGEN_STAGES = ("feedback", "constitutional")


class StageProject:
    """A folder with the data, the configs and the runs of stages. A run is named for its stage by default."""

    def __init__(self, folder, model):
        self.folder = folder
        self.model = model

    def write(self, rows, name="rows.jsonl"):
        write_jsonl(self.folder / name, rows)
        return self.folder / name

    def config_file(self, stage):
        text = f'model = "{self.model}"\ndata = "rows.jsonl"\n'
        if stage not in DATAGEN_STAGES:
            text += TRAINING
        file = self.folder / f"{stage}.toml"
        file.write_text(text)
        return file

    def load(self, stage, *overrides, run=None):
        run_dir = self.folder / (run or stage)
        return load_as(STAGES[stage], str(self.config_file(stage)), [f"run_dir={run_dir}", *overrides])

    async def plan(self, stage, *overrides):
        config = self.load(stage, *overrides)
        return await make_plan(*preflight(config), is_trial=True)

    async def run(self, stage, *overrides, run=None, stop=None):
        """Trains a stage, and returns its lines of metrics."""
        await run_stage(self.load(stage, *overrides, run=run), stop or asyncio.Event())
        return self.lines(f"{run or stage}/metrics.jsonl")

    async def make(self, stage, *overrides):
        """Runs a stage that generates data."""
        assert await write(self.load(stage, *overrides), asyncio.Event()) == 0

    def lines(self, name):
        return read_jsonl(self.folder / name)

    def weights(self, run):
        return (self.folder / run / "adapter" / "adapter_model.safetensors").read_bytes()
