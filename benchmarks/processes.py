"""The real commands as real processes, forked from one that has imported torch so that they start quickly."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from asyncrl.cli import app as cli
from tests.runs import Project
from tests.tiny import save_model


class Processes:
    """Their output goes to the file `log` in the project. The file `doomed` kills a learner in its next checkpoint."""

    def __init__(self, project: Project, *settings: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address, self.log = f"tcp://127.0.0.1:{self.port}", project.folder / "log"
        self._project, self._settings, self.started = project, settings, list[Any]()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["asyncrl.learner.service", "asyncrl.rollout.worker"])
        self.log.touch()

    def learner(self, *settings: str) -> Any:
        listen = f"learner.listen={self.address}"
        return self._start("learner", str(self._project.config), *self._settings, *settings, listen)

    def worker(self, address: str | None = None) -> Any:
        key = str(self._project.run / "worker.key")
        return self._start("rollout", "--learner", address or self.address, "--key", key)

    def _start(self, *arguments: str) -> Any:
        self.started.append(self._context.Process(target=_command, args=(arguments, self._project.folder)))
        self.started[-1].start()
        return self.started[-1]


@contextmanager
def processes(project: Project, *settings: str) -> Iterator[Processes]:
    made = Processes(project, *settings)
    try:
        yield made
    finally:
        for process in made.started:
            process.kill()


def new_project(name: str) -> Project:
    torch.set_num_threads(1)  # here and in each process, so that they all add in the same order
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    print(f"The run and its log are in {folder}.", flush=True)
    return Project(folder, save_model(folder / "model"))


def _command(arguments: list[str], folder: Path) -> None:
    def die_if_marked(event: str, details: tuple[Any, ...]) -> None:
        if event == "os.rename" and "checkpoints" in str(details[0]) and (folder / "doomed").exists():
            os.truncate(details[0], 100)
            os.kill(os.getpid(), signal.SIGKILL)

    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    sys.addaudithook(die_if_marked)
    sys.argv = ["asyncrl", *arguments]
    cli.main()
