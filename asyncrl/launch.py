"""`asyncrl train`: a learner and its workers as processes on this machine, which end together."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from asyncrl.config import load_config
from asyncrl.errors import UserError
from asyncrl.process import LIFELINE, STOP_SECONDS
from asyncrl.store.folder import RunFolder


async def train(source: str, overrides: Sequence[str], stop: asyncio.Event) -> int:
    """Gives the learner's exit status."""
    config = load_config(source, overrides)
    folder = RunFolder(config.run_dir)
    if config.learner.listen is None:
        overrides = [*overrides, "learner.listen=tcp://127.0.0.1:*"]
    # Threads that compete for a core are many times slower than threads that have their own.
    threads = max(1, _cores() // (1 + config.rollout.workers))
    learner = await Child.start(["learner", source, *overrides], threads)
    workers: dict[Child, Path] = {}
    try:
        await _first(learner.hear_address(), stop.wait())
        if learner.address:
            folder.logs.mkdir(exist_ok=True)
            for number in range(config.rollout.workers):
                log = folder.logs / f"worker-{number}.log"
                with log.open("ab") as output:
                    arguments = ["rollout", "--learner", learner.address, "--key", str(folder.worker_key)]
                    workers[await Child.start(arguments, threads, output)] = log
        await _first(learner.process.wait(), stop.wait(), *(_watch(worker, log) for worker, log in workers.items()))
    finally:
        await asyncio.gather(*(child.end() for child in (*workers, learner)))
    if (status := learner.process.returncode or 0) < 0 and not stop.is_set():
        raise UserError(f"The learner {_ending(status)}. Run the same command again to go on.")
    return max(0, status)


class Child:
    """An asyncrl command in a session of its own, so that Ctrl-C reaches only the launcher, which passes it on once."""

    def __init__(self, process: asyncio.subprocess.Process, lifeline: socket.socket) -> None:
        self.process, self._lifeline = process, lifeline
        self.address = ""

    @classmethod
    async def start(cls, arguments: Sequence[str], threads: int, output: IO[bytes] | None = None) -> Self:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        defaults = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"}
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "asyncrl", *arguments),
                env={**defaults, **os.environ, LIFELINE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return cls(process, ours)

    async def hear_address(self) -> None:
        """Wait until a learner says where it listens, or ends."""
        address = (await asyncio.get_running_loop().sock_recv(self._lifeline, 1024)).decode()
        self.address = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")

    async def end(self) -> None:
        self._lifeline.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), STOP_SECONDS + 5)
        with suppress(ProcessLookupError, PermissionError):  # and whatever an environment started and left
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()


async def _watch(worker: Child, log: Path) -> None:
    """Never returns: a worker leaves in good order when the run ends, and the learner is then about to."""
    start = log.stat().st_size
    if status := await worker.process.wait():
        with log.open("rb") as file:
            file.seek(max(start, log.stat().st_size - 4000))
            tail = "\n".join(file.read().decode(errors="replace").splitlines()[-20:])
        raise UserError(f"A worker {_ending(status)}. The end of {log}:\n{tail}")
    await asyncio.Event().wait()


async def _first(*waits: Coroutine[Any, Any, Any]) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(wait) for wait in waits]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when memory runs out"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota, if it has one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, int(quota) // int(period))
    return cores
