"""Writes checkpoints and adapter/ in the background, and trims the stored groups that no checkpoint needs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from asyncrl.config.services import Keep
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.training.backend import TrainerBackend
from asyncrl.weights.adapter import Adapter, write_checksummed_peft_folder

LAST_CHECKPOINT = "last_checkpoint"
"""The ledger's fact with the step of the checkpoint that was written last."""

_TRIM_SECONDS = 60  # for a run that stores groups and takes no step


class CheckpointWriter:
    """A newer write replaces a queued one of its kind, so a slow disk neither stalls training nor grows the queue."""

    def __init__(self, keep: Keep, folder: RunFolder, ledger: LedgerThread, trainer: TrainerBackend, step: int) -> None:
        self._keep = keep
        self._folder = folder
        self._ledger = ledger
        self._trainer = trainer
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._saved_step = step
        self._queued: dict[str, Callable[[], None]] = {}  # by kind of file
        self._has_work = asyncio.Event()
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    async def run(self) -> None:
        """Does the queued writes, until it is cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TRIM_SECONDS):
                    await self._has_work.wait()
            if not self._queued:
                await self._ledger.call(self._trim)
            while self._queued:
                kind = next(iter(self._queued))
                await run_in_thread(self._queued.pop(kind))
                if kind == "checkpoint":
                    await self._ledger.call(Ledger.set_fact, LAST_CHECKPOINT, max(self._checkpoints.steps(), default=0))
                    await self._ledger.call(self._trim)
            self._has_work.clear()
            self._is_idle.set()

    async def flush(self) -> None:
        """Waits until every queued write is on disk."""
        await self._is_idle.wait()

    def save_adapter(self, adapter: Adapter) -> None:
        write = partial(write_checksummed_peft_folder, self._folder.adapter, adapter, self._trainer.peft_config)
        self._queue("adapter", write)

    async def save_checkpoint(self, step: int) -> None:
        """Copies the trainer's state and queues its write, unless this step has a checkpoint already."""
        if step <= self._saved_step:
            return
        if self._keep.for_good(self._saved_step):
            await self.flush()  # a checkpoint that is kept for good must not be replaced in the queue
        state = await run_in_thread(self._trainer.save)
        self._saved_step = step
        self._queue("checkpoint", partial(self._checkpoints.save, step, state, self._keep))

    def _queue(self, kind: str, write: Callable[[], None]) -> None:
        self._queued[kind] = write
        self._is_idle.clear()
        self._has_work.set()

    def _trim(self, ledger: Ledger) -> None:
        if self._keep.groups_mb != "all":
            ledger.trim(self._keep.groups_mb * 10**6, self._checkpoints.fallback(self._keep))
