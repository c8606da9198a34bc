"""Runs a small project on disk, with its learner and workers on real sockets: in this process, or as commands."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
import torch

from asyncrl.cli.report.rollouts import rollouts
from asyncrl.config import load_config
from asyncrl.learner.service import run_learner
from asyncrl.protocol.keys import WorkerKey
from asyncrl.rollout.worker import run_worker
from asyncrl.runtime.errors import first_cause
from benchmarks.harness.tiny import save_model

ASYNCRL = [sys.executable, "-m", "asyncrl"]
CONFIG = """
model = "{model}"
run_dir = "run"
steps = 3
groups_per_step = 2
group_size = 4
[env.letters]
kind = "reward.py:reward"
data = "train.jsonl"
[lora]
rank = 4
[optimizer]
learning_rate = 0.01
[sampling]
max_tokens = 6
[learner]
listen = "tcp://127.0.0.1:*"
"""
LETTERS = """
def reward(completion):
    return sum(character.isascii() and character.isalpha() for character in completion) / 6
"""
# With this reward every group has signal, whatever was sampled. SGLang ignores the seed, so any other reward may tie.
NEVER_TIES = """
import random

async def reward(completion):
    return random.random()
"""


class Project:
    """A folder with a config, data and a reward function, in which a tiny model is rewarded for writing letters."""

    def __init__(self, folder, model=None):
        """Writes the project's files. Without a model, it opens a project that is there already."""
        self.folder = folder
        self.run = folder / "run"
        self.config = folder / "config.toml"
        self.with_eval = f"env.letters.eval_data={folder / 'test.jsonl'}"  # the override that turns evaluation on
        if model is None:
            return
        self.config.write_text(CONFIG.format(model=model))
        self.write_code(LETTERS)
        self.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(20)])
        self.write_rows([{"prompt": f"Held out {n}.", "n": -n} for n in range(1, 6)], "test.jsonl")

    def write_code(self, code):
        (self.folder / "reward.py").write_text(code)

    def write_rows(self, rows, name="train.jsonl"):
        write_jsonl(self.folder / name, rows)

    def load(self, *overrides):
        return load_config(str(self.config), overrides)

    def metrics(self):
        file = self.run / "metrics.jsonl"
        return read_jsonl(file) if file.exists() else []

    def last_step(self):
        """Reads only the end of the metrics, which a long trial grows to hundreds of megabytes."""
        with suppress(FileNotFoundError, IndexError), (self.run / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 20_000))
            return json.loads(file.read().split(b"\n")[-2])["step"]
        return 0

    def rollouts(self):
        return list(rollouts(self.run))

    def weights(self):
        return (self.run / "adapter" / "adapter_model.safetensors").read_bytes()

    @asynccontextmanager
    async def learner(self, *overrides):
        """Runs a learner in this process. It is stopped at the end of the block, if it has not finished."""
        with only_the_cause():
            async with asyncio.TaskGroup() as tasks:
                learner = RunningLearner(self, tasks, self.load(*overrides))
                await learner.address
                yield learner
                learner.stop.set()

    async def train(self, *overrides, workers=1):
        """Trains to the end in this process, and returns the lines of metrics."""
        async with self.learner(*overrides) as learner:
            for _ in range(workers):
                learner.add_worker()
            await learner.finished
        return self.metrics()


class RunningLearner:
    """A learner that runs as a task, and to which workers can be added."""

    def __init__(self, project, tasks, config):
        self._project = project
        self._tasks = tasks
        self.stop = asyncio.Event()
        self.address = asyncio.get_running_loop().create_future()
        self.finished = tasks.create_task(run_learner(config, self.stop, self.address.set_result))

    @property
    def key(self):
        return WorkerKey.read(self._project.run / "worker.key")

    def worker(self, *overrides, stop=None):
        """Returns a worker's coroutine. It stops with the learner unless it is given its own event."""
        return run_worker(self.address.result(), self.key, overrides, stop or self.stop)

    def add_worker(self, *overrides):
        return self._tasks.create_task(self.worker(*overrides))


def new_project(name, **model_changes):
    """Returns a benchmark's project, in a temporary folder that is kept for inspection."""
    torch.set_num_threads(1)  # as in each forked command, so that a replay adds its numbers in the same order
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    print(f"The run and its log are in {folder}.", flush=True)
    return Project(folder, save_model(folder / "model", **model_changes))


def write_jsonl(file, rows):
    """Writes a row a line. A row that is a string is written as it is, so it can be broken JSON."""
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    file.write_text("\n".join(lines) + "\n")


def read_jsonl(file):
    """Returns the rows of the complete lines. The last line may still be being written."""
    *lines, _ = file.read_text().split("\n")
    return [json.loads(line) for line in lines]


def loaded_as_its_card_says(folder):
    """Returns an exported model, loaded by the code in its model card."""
    code = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
    code = code.partition("processor =")[0]  # Qwen's processor would need torchvision, for videos.
    names = {}
    exec(code.replace("THIS_FOLDER", str(folder)), names)  # noqa: S102
    return names["model"].eval()


@contextmanager
def only_the_cause():
    """Raises an exception group's first cause in its place."""
    try:
        yield
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def until(condition, seconds=60):
    """Polls `condition` on the event loop, and returns its first true result."""
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


def wait_until(condition, seconds=120):
    """Polls `condition` in this thread, and returns its first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def command(*arguments, cwd=None):
    """Runs an asyncrl command to its end in a new interpreter, and captures its output."""
    line = [*ASYNCRL, *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=200, check=False)


@contextmanager
def started(*arguments, log):
    """Starts an asyncrl command in a new interpreter. It is killed with its descendants at the end of the block."""
    with log.open("a") as output:
        process = psutil.Popen([*ASYNCRL, *map(str, arguments)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill_family(process)


def kill_family(process):
    """Kills a process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def is_alive(process):
    """Returns whether any thread of a process is left.

    A process shows as a zombie once its main thread has ended, but holds its locks until its last thread has.
    """
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
