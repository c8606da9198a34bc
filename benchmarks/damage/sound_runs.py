"""Trains the runs that are then damaged. Together they have every kind of file that a finished run holds."""

import asyncio
import io
import shutil
from contextlib import redirect_stdout

from asyncrl.cli.control import control_folder, make_command
from asyncrl.config.loading import load_as
from asyncrl.config.stages import STAGES
from asyncrl.stages.service import run_stage
from benchmarks.damage.judging import SECONDS, DamagedRuns
from benchmarks.damage.readers import RlReaders, StageReaders

STEPS = 6
BEST_STEP = 3  # It has no checkpoint at the end, so best/ is the only place with its weights.
SETTINGS = ["dtype=float32", "eval.every=1", "learner.checkpoint_every=1", "keep.checkpoints=2", "keep.every=2"]
# Every change of a reply changes its reward, and a file named "bonus" decides which evaluation is the best.
REWARD = """
import pathlib, zlib

def reward(completion, problem):
    has_bonus = problem["n"] < 0 and pathlib.Path(__file__).with_name("bonus").exists()
    return zlib.crc32(completion.encode()) / 2**32 + has_bonus
"""
STAGE_CONFIG = """
model = "{model}"
run_dir = "run"
data = "train.jsonl"
batch_size = 2
dtype = "float32"
lora.rank = 4
optimizer.learning_rate = 0.01
learner.checkpoint_every = 1
learner.metrics_port = 0
keep.checkpoints = 2
keep.every = 2
"""
CHATS = [{"prompt": f"Say {n}.", "completion": f"It is {n}."} for n in range(12)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"yes {n}", "rejected": "no"} for n in range(12)]
LOGGED = [{"prompt": f"Say {n}.", "n": n, "completion": text, "reward": 0} for n in range(6) for text in ("yes", "no")]
STAGE_ROWS = {"sft": CHATS, "dpo": PAIRS, "reward-model": PAIRS, "offline": LOGGED}
KINDS = ["rl", *STAGE_ROWS]


async def finished_run(project, kind):
    """Trains a run of one of the `KINDS`, writes its report, and returns it ready to be damaged."""
    project.write_code(REWARD)
    with redirect_stdout(io.StringIO()):
        readers = await _train_rl(project) if kind == "rl" else await _train_stage(project, kind)
    commands = readers.by_name()
    await commands["report"]()
    return DamagedRuns(project, commands)


async def _train_rl(project):
    """The run has a start adapter, evaluations, four checkpoints, a live change and a log."""
    settings = [*SETTINGS, project.with_eval, f"adapter={project.folder / 'first'}"]
    bonus = project.folder / "bonus"
    await project.train("steps=1", "dtype=float32")
    _keep_only_the_adapter(project)
    await project.train(*settings, f"steps={BEST_STEP - 1}")
    bonus.touch()
    await project.train(*settings, f"steps={BEST_STEP}")
    bonus.unlink()
    async with project.learner(*settings, f"steps={STEPS}") as learner:
        await control_folder(project.run, make_command(["set", "optimizer.learning_rate=0.005"]), SECONDS)
        learner.add_worker()
        await learner.finished
    (project.run / "logs").mkdir()
    (project.run / "logs" / "worker-0.log").write_text("A worker's output.\n")
    return RlReaders(project, settings, STEPS)


async def _train_stage(project, stage):
    """The run has a start adapter and checkpoints. Offline RL has cached scores, and the others have evaluations."""
    project.config.write_text(STAGE_CONFIG.format(model=project.load().model))
    rows = STAGE_ROWS[stage]
    project.write_rows(rows[2:])
    if stage == "offline":
        settings = [f"rescore.kind={project.folder / 'reward.py'}:reward"]
    else:
        project.write_rows(rows[:2], "test.jsonl")
        settings = [f"eval_data={project.folder / 'test.jsonl'}", "eval.every=1"]

    async def train(steps):
        config = load_as(STAGES[stage], str(project.config), [*settings, f"steps={steps}"])
        await run_stage(config, asyncio.Event())

    await train(1)
    _keep_only_the_adapter(project)
    settings.append(f"adapter={project.folder / 'first'}")
    await train(STEPS)
    return StageReaders(project, stage, train, STEPS)


def _keep_only_the_adapter(project):
    (project.run / "adapter").rename(project.folder / "first")
    shutil.rmtree(project.run)
