"""Runs a learner and its workers on this machine. They are restarted if they crash, and they end together."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from subprocess import DEVNULL, PIPE

from asyncrl.cli.gpus import divide_gpus
from asyncrl.config import Config, load_config
from asyncrl.config.loading import pin_config
from asyncrl.config.placement import Allotment, Placement
from asyncrl.protocol.keys import require_matching_keys
from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.process import (
    ADDRESS_FOLLOWS,
    COMMAND,
    CRASHED,
    STOP_SECONDS,
    SUPERVISED,
    WAS_DISMISSED,
    WAS_LEASED,
    Stopping,
    cores,
    ending,
    is_under_torchrun,
)
from asyncrl.runtime.tasks import first_of
from asyncrl.store.folder import RunFolder
from asyncrl.store.logs import Log
from asyncrl.store.status import last_reported

log = logging.getLogger(__name__)

_BACK_OFF_SECONDS = (1, 2, 4, 8, 16, 32)
_STEADY_SECONDS = 600  # A process that lasted this long starts its back-off anew.
_EXIT_SECONDS = 5  # A child enforces its own deadline for stopping, and is killed this much later.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


async def train(source: str, overrides: Sequence[str], stopping: Stopping) -> int:
    """Runs `asyncrl learner` and `asyncrl rollout` as children, and returns the learner's exit status."""
    if is_under_torchrun():
        raise UserError("Give torchrun `asyncrl learner`, and start workers beside it. Or set learner.ranks instead.")
    pin_config(source)
    config = load_config(source, overrides)
    folder = RunFolder(config.run_dir)
    log.info("Starting. The workers' output, and what an environment prints, goes to %s.", folder.logs)
    placement = await first_of(divide_gpus(config, source, overrides), stopping.requested.wait())
    if not isinstance(placement, Placement):
        return 0
    if placement.workers and folder.ledger.exists() and folder.learner_key(config).exists():
        require_matching_keys(folder.learner_key(config), folder.worker_key(config))
    threads = _threads_each(config.learner.ranks + len(placement.workers))

    arguments = ["learner", source, *overrides]
    if config.learner.listen is None:
        arguments.append("learner.listen=tcp://127.0.0.1:*")
    arguments += placement.learner.overrides("learner")
    variables = _allocator_variables() if placement.learner.gpus else {}
    learner = SupervisedProcess("The learner", arguments, threads, stopping, variables=variables)
    workers: list[SupervisedProcess] = []
    try:
        # The workers start before the learner listens, so that they import while it does.
        for number, allotment in enumerate(placement.workers):
            output = Log(folder.logs / f"worker-{number}.log", config.keep)
            arguments = _worker_arguments(config, number, allotment)
            workers.append(SupervisedProcess("A worker", arguments, threads, stopping, output))
        await _connect_and_supervise(learner, workers, folder, stopping.requested)
    finally:
        has_listened = bool(learner.address)
        has_nothing_to_save = stopping.requested.is_set() and not has_listened
        # The workers stop first, so that the learner still receives their last groups.
        await asyncio.gather(*(worker.stop(at_once=not has_listened) for worker in workers))
        status = await learner.stop(at_once=has_nothing_to_save)
    if status < 0 and not stopping.requested.is_set():
        raise UserError(f"The learner {ending(status)}. Run the same command again to go on.")
    return max(0, status)


async def supervise(arguments: list[str], ranks: int, stopping: Stopping, stop_seconds: float) -> int:
    """Runs a command with several ranks, and restarts all of them if one is lost. Returns its exit status."""
    learner = SupervisedProcess("The learner", arguments, _threads_each(ranks), stopping)
    try:
        await first_of(learner.keep_running(), stopping.requested.wait())
    finally:
        status = await learner.stop(seconds=stop_seconds)
    if status == -signal.SIGKILL:
        raise UserError(f"The learner {ending(status)}. Run the same command again to go on from its checkpoint.")
    return max(0, status)


class SupervisedProcess:
    """An asyncrl command that starts at once as a child, and can be restarted when it crashes.

    It has a session of its own, so Ctrl-C reaches only the launcher, which passes it on once.
    """

    def __init__(
        self,
        name: str,
        arguments: list[str],
        threads: int | None,
        stopping: Stopping,
        output: Log | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """With `threads` of None, the command has the machine to itself, and supervises its own children."""
        self.address = ""
        """Where a learner listens, once `receive_address` has returned."""
        self._name = name
        self._arguments = arguments
        self._threads = threads
        self._stopping = stopping
        self._output = output
        self._variables = variables or {}
        self._process = self._start()

    async def receive_address(self) -> None:
        """Waits until a learner says where it listens, or ends. After a restart it listens there again."""
        self.address = await self._process.receive()
        if self.address:
            self._arguments.append(f"learner.listen={self.address}")

    def send_address(self, address: str) -> None:
        """Tells a worker where the learner listens. After a restart it gets the address as an argument."""
        self._arguments[self._arguments.index(ADDRESS_FOLLOWS)] = address
        stdin = self._process.stdin
        assert stdin
        with suppress(BrokenPipeError), stdin:  # If the worker has died, `keep_running` deals with it.
            stdin.write(address.encode())

    async def wait(self) -> int:
        return await self._process.wait_async()

    async def keep_running(self, is_worker: bool = False, run: RunFolder | None = None) -> int:
        """Restarts the process after each crash, and returns the status with which it ends of its own accord.

        An error that it reports as the user's is not a crash, because a restart would only repeat it. A worker
        that ends well without being dismissed was stopped by someone else, and is restarted too. It gives up on
        a process that keeps crashing, unless that has taken `run` further in between.
        """
        furthest_step = 0
        pauses = list(_BACK_OFF_SECONDS)
        while True:
            started_at = time.monotonic()
            status = await self.wait()
            said = self._process.last_messages()
            has_left_early = is_worker and status == 0 and WAS_DISMISSED not in said
            if not (status < 0 or status == CRASHED or has_left_early):
                return status
            await self.stop(at_once=True)
            # A worker that got as far as a lease can start. If rows kill it, it is the learner that finds them.
            reported = last_reported(run) if run else None
            step = reported.step if reported else 0
            if time.monotonic() - started_at > _STEADY_SECONDS or WAS_LEASED in said or step > furthest_step:
                pauses = list(_BACK_OFF_SECONDS)
            furthest_step = max(furthest_step, step)
            if not pauses:
                raise self.failure(f"keeps crashing, and last {ending(status)}")
            pause = pauses.pop(0)
            see_log = f" (see {self._output.path})" if self._output else ""
            log.warning("%s %s%s. Starting it again in %d s.", self._name, ending(status), see_log, pause)
            await asyncio.sleep(pause)
            self._process = self._start()

    def failure(self, what_happened: str) -> UserError:
        """Returns an error about this process, with the end of its log if it has one."""
        if self._output is None:
            return UserError(f"{self._name} {what_happened}.")
        return UserError(f"{self._name} {what_happened}. The end of {self._output.path}:\n{self._output.tail()}")

    async def stop(self, *, at_once: bool = False, seconds: float = STOP_SECONDS) -> int:
        """Ends the process and whatever an environment started in it, and returns its exit status."""
        status = await self._process.stop(0 if at_once else seconds + _EXIT_SECONDS)
        self._stopping.children.discard(self._process.pid)
        if self._output:
            self._output.drain()
        return status

    def _start(self) -> ChildProcess:
        defaults = {"TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"}
        if self._threads is not None:
            defaults |= {"OMP_NUM_THREADS": str(self._threads), SUPERVISED: "1"}
        with self._output.pipe() if self._output else nullcontext() as output:
            process = ChildProcess(
                [*COMMAND, *self._arguments],
                env={**defaults, **os.environ, **self._variables},
                stdin=PIPE if ADDRESS_FOLLOWS in self._arguments else DEVNULL,
                stdout=output,
                stderr=output,
                new_session=True,
            )
        self._stopping.children.add(process.pid)
        return process


def _threads_each(processes: int) -> int:
    """Divides the cores. Threads that compete for a core are many times slower than threads that have their own."""
    return max(1, cores() // processes)


def _allocator_variables() -> dict[str, str]:
    """Returns the learner's setting for torch's allocator, unless the user has made one.

    Microbatches differ in size, and would fragment segments of a fixed size. Workers do not get the setting, because
    some of SGLang's features refuse it.
    """
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def _worker_arguments(config: Config, number: int, allotment: Allotment) -> list[str]:
    key = RunFolder(config.run_dir).worker_key(config)
    arguments = ["rollout", "--learner", ADDRESS_FOLLOWS, "--key", str(key), *allotment.overrides("rollout")]
    if first_port := config.rollout.metrics_port:
        arguments.append(f"rollout.metrics_port={first_port + number}")
    return arguments


async def _connect_and_supervise(
    learner: SupervisedProcess, workers: Sequence[SupervisedProcess], run: RunFolder, stop: asyncio.Event
) -> None:
    """Passes the learner's address to the workers, and keeps all running until the learner ends or `stop` is set."""
    await first_of(learner.receive_address(), stop.wait())
    if not learner.address:  # It failed while it was starting, and is not started again.
        await first_of(learner.wait(), stop.wait())
        return
    local_address = learner.address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    for worker in workers:
        worker.send_address(local_address)
    await first_of(learner.keep_running(run=run), stop.wait(), *map(_supervise_worker, workers))


async def _supervise_worker(worker: SupervisedProcess) -> None:
    """Raises if the worker fails, and never returns.

    A worker is dismissed when the run ends. The learner is then about to exit, and must be left to finish.
    """
    if status := await worker.keep_running(is_worker=True):
        raise worker.failure(ending(status))
    await asyncio.Event().wait()
