"""`asyncrl train`: a learner and its workers as processes on this machine, which end together."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from asyncrl.config import load_config
from asyncrl.config.placement import place
from asyncrl.errors import UserError
from asyncrl.process import LIFELINE, STOP_SECONDS, Stopping, ending, first_of
from asyncrl.store.folder import RunFolder

log = logging.getLogger(__name__)


async def train(source: str, overrides: Sequence[str], stopping: Stopping) -> int:
    """Gives the learner's exit status."""
    config = load_config(source, overrides)
    folder, stop = RunFolder(config.run_dir), stopping.requested
    log.info("Starting. The workers' output, and what an environment prints, goes to %s.", folder.logs)
    if config.learner.listen is None:
        overrides = [*overrides, "learner.listen=tcp://127.0.0.1:*"]
    placement = place(config, gpus := await _count_gpus())
    if gpus:
        log.info("%s", placement)
    # Threads that compete for a core are many times slower than threads that have their own.
    threads = max(1, _cores() // (1 + len(placement.workers)))
    learner = await Child.start(["learner", source, *overrides, *placement.learner.overrides("learner")], threads)
    stopping.children.add(learner.process.pid)
    workers: dict[Child, Path] = {}
    try:
        await first_of(learner.hear_address(), stop.wait())
        if learner.address:
            folder.logs.mkdir(exist_ok=True)
            arguments = ["rollout", "--learner", learner.address, "--key", str(folder.worker_key)]
            for number, seat in enumerate(placement.workers):
                file = folder.logs / f"worker-{number}.log"
                with file.open("ab") as output:
                    worker = await Child.start([*arguments, *seat.overrides("rollout")], threads, output)
                workers[worker] = file
                stopping.children.add(worker.process.pid)
        await first_of(learner.process.wait(), stop.wait(), *(_watch(*each) for each in workers.items()))
    finally:
        has_nothing_to_save = stop.is_set() and not learner.address
        await asyncio.gather(*(child.end(at_once=has_nothing_to_save) for child in (*workers, learner)))
    if (status := learner.process.returncode or 0) < 0 and not stop.is_set():
        raise UserError(f"The learner {ending(status)}. Run the same command again to go on.")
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

    async def end(self, at_once: bool) -> None:
        self._lifeline.close()
        with suppress(TimeoutError, ProcessLookupError):
            self.process.terminate()  # one that is still importing does not watch its lifeline yet
            await asyncio.wait_for(self.process.wait(), 0 if at_once else STOP_SECONDS + 5)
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
        raise UserError(f"A worker {ending(status)}. The end of {log}:\n{tail}")
    await asyncio.Event().wait()


async def _count_gpus() -> int:
    """In a process of its own, so that the launcher does not hold torch for the whole run."""
    code = "import torch; print(torch.cuda.device_count())"
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", code, stdout=asyncio.subprocess.PIPE)
    return int((await process.communicate())[0] or 0)


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota, if it has one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, int(quota) // int(period))
    return cores
