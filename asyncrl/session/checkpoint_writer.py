"""What a run keeps in its folder, and for how long. Checkpoints and adapter/ are written behind the loop's back."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from asyncrl.config.schema import Training
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.store.best import Best
from asyncrl.store.checkpoints import Checkpoints, StepFiles
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter, write_peft_folder

_TRIM_SECONDS = 60  # for a run that stores groups and takes no step


class CheckpointWriter:
    """Of each kind of file only the newest waits, so a slow disk costs neither time nor ever more memory."""

    def __init__(self, config: Training, folder: RunFolder, ledger: Ledger, trainer: Trainer, step: int) -> None:
        self._keep, self._folder, self._ledger, self._trainer = config.keep, folder, ledger, trainer
        self._checkpoints, self._saved_step = Checkpoints(folder.checkpoints), step
        self._best = Best(folder)
        self._under_evaluation = StepFiles(folder.evaluating)
        self._waiting: dict[str, Callable[[], None]] = {}
        self._has_work, self._done = asyncio.Event(), asyncio.Event()
        self._done.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TRIM_SECONDS):
                    await self._has_work.wait()
            if not self._waiting:
                self._trim()
            while self._waiting:
                await run_in_thread(self._waiting.pop(kind := next(iter(self._waiting))))
                if kind == "checkpoint":
                    self._trim()
            self._has_work.clear()
            self._done.set()

    async def flush(self) -> None:
        await self._done.wait()

    async def save_adapter(self) -> None:
        adapter, peft_config = await run_in_thread(self._trainer.snapshot), self._trainer.peft_config
        self._submit("adapter", lambda: write_peft_folder(self._folder.adapter, adapter, peft_config))

    async def checkpoint(self, step: int) -> None:
        if step > self._saved_step:
            if self._keep.for_good(self._saved_step):  # and so must not give way to this one
                await self.flush()
            self._saved_step, state = step, await run_in_thread(self._trainer.save)
            self._submit("checkpoint", lambda: self._checkpoints.save(step, state, self._keep))

    async def begin_evaluation(self, step: int, adapter: Adapter) -> None:
        self._ledger.set_evaluation(step, None)
        await run_in_thread(self._under_evaluation.write, step, adapter.data)

    async def end_evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        if adapter := await run_in_thread(self.under_evaluation, step):
            await self.offer(step, metrics, adapter)
        self._ledger.set_evaluation(step, metrics)
        self._under_evaluation.remove(step)

    async def offer(self, step: int, metrics: Mapping[str, Any], adapter: Adapter) -> None:
        await run_in_thread(self._best.offer, step, metrics, adapter, self._trainer.peft_config)

    def under_evaluation(self, step: int) -> Adapter | None:
        return Adapter(data) if (data := self._under_evaluation.read(step)) else None

    def drop_evaluations(self, but: Collection[int]) -> None:
        for stray in set(self._under_evaluation.steps()) - set(but):
            self._under_evaluation.remove(stray)

    def _submit(self, kind: str, write: Callable[[], None]) -> None:
        self._waiting[kind] = write
        self._done.clear()
        self._has_work.set()

    def _trim(self) -> None:
        if self._keep.groups_mb != "all":
            self._ledger.trim(self._keep.groups_mb * 10**6, self._checkpoints.fallback(self._keep))
