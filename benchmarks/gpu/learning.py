"""Trains a small random model to write letters, kills the run halfway, resumes it, and replays all of its steps."""

import sys
from pathlib import Path
from statistics import mean

import torch

from asyncrl.models.device import pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.training.trainer import Trainer
from benchmarks.gpu.random_model import DEVICE
from benchmarks.harness.audit import replay
from benchmarks.harness.runs import Project, is_alive, started, wait_until
from benchmarks.harness.tiny import save_model

STEPS = 40
KILLED_AFTER = 25
COMPARED_STEPS = 5
MIN_GAIN = 2
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
SETTINGS = [f"steps={STEPS}", "group_size=8", "sampling.max_tokens=32", "learner.checkpoint_every=10"]
SETTINGS += ["optimizer.learning_rate=0.003", "rollout.engine=torch", "learner.metrics_port=0"]
REWARD = """
def reward(completion):
    return sum(each.isascii() and each.isalpha() for each in completion) / max(32, len(completion))
"""


def train_until(project: Project, step: int | None) -> None:
    """Runs `asyncrl train`, and kills all its processes after `step`. Without a step, it runs to the end."""
    log = project.folder / "log"
    with started("train", project.config, *SETTINGS, log=log) as process:
        wait_until(lambda: not is_alive(process) or (step is not None and len(project.metrics()) >= step), 900)
    if len(project.metrics()) < (step or STEPS):
        sys.exit(f"{log.read_text()[-3000:]}\n`asyncrl train` ended early.")


def main(folder: Path) -> None:
    folder.mkdir()
    project = Project(folder, save_model(folder / "model", **SHAPE))
    project.write_code(REWARD)
    train_until(project, KILLED_AFTER)
    train_until(project, None)

    steps = project.metrics()
    first = mean(step["reward"] for step in steps[:COMPARED_STEPS])
    last = mean(step["reward"] for step in steps[-COMPARED_STEPS:])
    gap = max(step["logprob_gap"] or 0 for step in steps)
    summary = f"The reward went from {first:.2f} to {last:.2f}, with a logprob gap of at most {gap:.2g}."
    if not last > MIN_GAIN * first:
        sys.exit(f"It has not learnt. {summary}")
    if any(step["failed_fast_paths"] for step in steps):
        sys.exit(f"{(folder / 'log').read_text()[:3000]}\nA fast path has failed. {summary}")

    config = project.load()
    files = ModelFiles(config.model)
    torch.set_num_threads(1)
    trainer = Trainer(files, config.lora, pick_dtype("auto", DEVICE, files.config), DEVICE, config.seed)
    if replay(project, trainer=trainer) != project.weights():
        sys.exit(f"A replay of the steps gives other weights. {summary}")
    print(f"{summary} After a kill, the weights equal those of a replay bit for bit.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
