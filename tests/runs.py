"""Projects on disk, and learners and workers on real sockets: in this process, or as commands."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil

from asyncrl.cli.report.rollouts import rollouts
from asyncrl.config import load_config
from asyncrl.learner.service import run_learner
from asyncrl.protocol.keys import WorkerKey
from asyncrl.rollout.worker import run_worker
from asyncrl.runtime.errors import first_cause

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


class Project:
    """A tiny model is rewarded for writing letters."""

    def __init__(self, folder, model=None):
        """Without a model, its files are there already."""
        self.folder, self.run, self.config = folder, folder / "run", folder / "config.toml"
        if model is None:
            return
        self.config.write_text(CONFIG.format(model=model))
        self.write_code(LETTERS)
        self.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(20)])
        self.write_rows([{"prompt": f"Held out {n}.", "n": -n} for n in range(1, 6)], "test.jsonl")
        self.with_eval = f"env.letters.eval_data={folder / 'test.jsonl'}"

    def write_code(self, code):
        (self.folder / "reward.py").write_text(code)

    def write_rows(self, rows, name="train.jsonl"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (self.folder / name).write_text("\n".join(lines) + "\n")

    def load(self, *overrides):
        return load_config(str(self.config), overrides)

    def metrics(self):
        file = self.run / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def rollouts(self):
        return list(rollouts(self.run))

    def weights(self):
        return (self.run / "adapter" / "adapter_model.safetensors").read_bytes()

    @asynccontextmanager
    async def learner(self, *overrides):
        """It is stopped on the way out, if it has not finished."""
        with only_the_cause():
            async with asyncio.TaskGroup() as tasks:
                service = Service(self, tasks, self.load(*overrides))
                await service.address
                yield service
                service.stop.set()

    async def train(self, *overrides, workers=1):
        async with self.learner(*overrides) as learner:
            for _ in range(workers):
                learner.add_worker()
            await learner.finished
        return self.metrics()


class Service:
    def __init__(self, project, tasks, config):
        self._project, self._tasks = project, tasks
        self.stop, self.address = asyncio.Event(), asyncio.get_running_loop().create_future()
        self.finished = tasks.create_task(run_learner(config, self.stop, self.address.set_result))

    @property
    def key(self):
        return WorkerKey.read(self._project.run / "worker.key")

    def worker(self, *overrides, stop=None):
        return run_worker(self.address.result(), self.key, overrides, stop or self.stop)

    def add_worker(self, *overrides):
        return self._tasks.create_task(self.worker(*overrides))


@contextmanager
def only_the_cause():
    try:
        yield
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def command(*arguments, cwd=None):
    line = [sys.executable, "-m", "asyncrl", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=200, check=False)


@contextmanager
def started(*arguments, log):
    with log.open("a") as output:
        process = psutil.Popen([sys.executable, "-m", "asyncrl", *map(str, arguments)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill_family(process)


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def enter_namespaces():
    """Start this program again as root of a user, a mount and a network namespace, where it can harm nothing."""
    if not os.environ.get("IN_NAMESPACES"):
        unshare = ["unshare", "--map-root-user", "--mount", "--net"]
        os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {"IN_NAMESPACES": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def loaded_as_its_card_says(folder):
    code = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
    code = code.partition("processor =")[0]  # Qwen's would need torchvision, for videos
    exec(code.replace("THIS_FOLDER", str(folder)), names := {})  # noqa: S102
    return names["model"].eval()
