"""`asyncrl train`: a learner and its workers on this machine. They are restarted if they crash, and end together."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from asyncrl.config import load_config
from asyncrl.config.placement import place
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.process import (
    ADDRESS_FOLLOWS,
    COMMAND,
    CRASHED,
    LIFELINE,
    STOP_SECONDS,
    SUPERVISED,
    Stopping,
    cores,
    ending,
    is_under_torchrun,
)
from asyncrl.runtime.tasks import first_of
from asyncrl.store.folder import RunFolder
from asyncrl.store.logs import Log

log = logging.getLogger(__name__)

_BACK_OFF_SECONDS = (1, 2, 4, 8, 16, 32)
_COUNTING_SECONDS = 600
_STEADY_SECONDS = 600  # a process that lasted this long starts its back-off anew


async def train(source: str, overrides: Sequence[str], stopping: Stopping) -> int:
    """Gives the learner's exit status."""
    if is_under_torchrun():
        raise UserError("Give torchrun `asyncrl learner`, and start workers beside it. Or set learner.ranks instead.")
    config = load_config(source, overrides)
    folder, stop = RunFolder(config.run_dir), stopping.requested
    log.info("Starting. The workers' output, and what an environment prints, goes to %s.", folder.logs)
    if config.learner.listen is None:
        overrides = [*overrides, "learner.listen=tcp://127.0.0.1:*"]
    placement = place(config, gpus := await _count_gpus())
    if gpus:
        log.info("%s", placement)
    # Threads that compete for a core are many times slower than threads that have their own.
    threads = max(1, cores() // (config.learner.ranks + len(placement.workers)))
    arguments = ["learner", source, *overrides, *placement.learner.overrides("learner")]
    learner, workers = Child("The learner", arguments, threads, stopping), list[Child]()
    await learner.start()
    try:
        for number, allotment in enumerate(placement.workers):  # already, so that they import while the learner does
            key = str(folder.worker_key(config))
            arguments = ["rollout", "--learner", ADDRESS_FOLLOWS, "--key", key, *allotment.overrides("rollout")]
            if first := config.rollout.metrics_port:
                arguments.append(f"rollout.metrics_port={first + number}")
            output = Log(folder.logs / f"worker-{number}.log", config.keep)
            workers.append(Child("A worker", arguments, threads, stopping, output))
            await workers[-1].start()
        await first_of(learner.hear_address(), stop.wait())
        if address := learner.address:
            learner.arguments.append(f"learner.listen={address}")  # so that the workers find it after a restart
            for worker in workers:
                worker.tell_address(address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:"))
            await first_of(learner.keep_running(), stop.wait(), *map(_watch, workers))
        else:
            await first_of(learner.process.wait(), stop.wait())
    finally:
        has_nothing_to_save = stop.is_set() and not learner.address
        await asyncio.gather(*(worker.end(at_once=not learner.address) for worker in workers))  # first, to deliver
        await learner.end(at_once=has_nothing_to_save)
    if (status := learner.process.returncode or 0) < 0 and not stop.is_set():
        raise UserError(f"The learner {ending(status)}. Run the same command again to go on.")
    return max(0, status)


async def supervise(arguments: list[str], ranks: int, stopping: Stopping, stop_seconds: float) -> int:
    """A command with several ranks, which all start again if one is lost."""
    child = Child("The learner", arguments, max(1, cores() // ranks), stopping)
    await child.start()
    try:
        await first_of(child.keep_running(), stopping.requested.wait())
    finally:
        await child.end(at_once=False, seconds=stop_seconds)
    if (status := child.process.returncode or 0) == -signal.SIGKILL:
        raise UserError(f"The learner {ending(status)}. Run the same command again to go on from its checkpoint.")
    return max(0, status)


class Child:
    """An asyncrl command in a session of its own, so that Ctrl-C reaches only the launcher, which passes it on once."""

    def __init__(
        self, name: str, arguments: list[str], threads: int, stopping: Stopping, output: Log | None = None
    ) -> None:
        self.arguments, self.address = arguments, ""
        self._name, self._threads, self._stopping, self._output = name, threads, stopping, output

    async def start(self) -> None:
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        defaults = {"OMP_NUM_THREADS": str(self._threads), "TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"}
        with theirs, self._output.pipe() if self._output else nullcontext() as output:
            self.process = await asyncio.create_subprocess_exec(
                *COMMAND,
                *self.arguments,
                env={**defaults, **os.environ, LIFELINE: str(theirs.fileno()), SUPERVISED: "1"},
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.PIPE if ADDRESS_FOLLOWS in self.arguments else asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stopping.children.add(self.process.pid)

    async def hear_address(self) -> None:
        """Wait until a learner says where it listens, or ends."""
        self.address = (await asyncio.get_running_loop().sock_recv(self._lifeline, 1024)).decode()

    def tell_address(self, address: str) -> None:
        assert self.process.stdin
        self.arguments[self.arguments.index(ADDRESS_FOLLOWS)] = address  # for a restart
        self.process.stdin.write(address.encode())
        self.process.stdin.close()

    async def keep_running(self) -> int:
        """Gives the status with which it ends of its own accord. A fault that it explains would only come again."""
        pauses = list(_BACK_OFF_SECONDS)
        while True:
            began = time.monotonic()
            if 0 <= (status := await self.process.wait()) != CRASHED:
                return status
            await self.end(at_once=True)
            if time.monotonic() - began > _STEADY_SECONDS:
                pauses = list(_BACK_OFF_SECONDS)
            if not pauses:
                raise self.failure(f"keeps crashing, and last {ending(status)}")
            see = f" (see {self._output.path})" if self._output else ""
            log.warning("%s %s%s. Starting it again in %d s.", self._name, ending(status), see, pauses[0])
            await asyncio.sleep(pauses.pop(0))
            await self.start()

    def failure(self, what: str) -> UserError:
        if self._output is None:
            return UserError(f"{self._name} {what}.")
        return UserError(f"{self._name} {what}. The end of {self._output.path}:\n{self._output.tail()}")

    async def end(self, at_once: bool, seconds: float = STOP_SECONDS) -> None:
        self._lifeline.close()
        with suppress(TimeoutError, ProcessLookupError):
            self.process.terminate()  # one that is still importing does not watch its lifeline yet
            async with asyncio.timeout(0 if at_once else seconds + 5):
                await self.process.wait()
        if self.process.pid in self._stopping.children:
            with suppress(ProcessLookupError, PermissionError):  # and whatever an environment started and left
                os.killpg(self.process.pid, signal.SIGKILL)
            self._stopping.children.remove(self.process.pid)
        await self.process.wait()
        if self._output:
            self._output.drain()


async def _watch(worker: Child) -> None:
    """Never returns: a worker leaves in good order when the run ends, and the learner is then about to."""
    if status := await worker.keep_running():
        raise worker.failure(ending(status))
    await asyncio.Event().wait()


async def _count_gpus() -> int:
    """In a process of its own, so that the launcher does not hold torch for the whole run."""
    code = "import torch; print(torch.cuda.device_count())"
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", code, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(_COUNTING_SECONDS):
            return int((await process.communicate())[0] or 0)
    except TimeoutError:
        process.kill()
        raise UserError(f"torch has not counted the GPUs after {_COUNTING_SECONDS} s. Check the driver.") from None
