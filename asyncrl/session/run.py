"""What a step loop works with: the trainer, and the means to record steps and evaluations in the run folder."""

import asyncio
from collections.abc import Mapping
from typing import Any

from asyncrl.config.schema import Training
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.checkpoint_writer import CheckpointWriter
from asyncrl.session.monitor import RunMonitor
from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.store.metrics import MetricsFile
from asyncrl.store.rollback import restore_best
from asyncrl.training.backend import TrainerBackend
from asyncrl.types import Fate
from asyncrl.weights.adapter import Adapter


class TrainingRun:
    """A run whose trainer is loaded. The ledger has each result before any other file or any monitor does."""

    def __init__(
        self,
        config: Training,
        trainer: TrainerBackend,
        reference: Adapter,
        ledger: LedgerThread,
        monitor: RunMonitor,
        step: int,
        stop: asyncio.Event,
    ) -> None:
        self.folder = RunFolder(config.run_dir)
        self.trainer = trainer
        self.reference = reference
        """The policy that the run began with, however often it has been resumed."""
        self.ledger = ledger
        self.stop = stop
        """When this is set, the loop ends its step and returns."""
        self.step = step
        """The last step that is finished."""
        self.writer = CheckpointWriter(config.keep, self.folder, ledger, trainer, step)
        self.first_saved_step = 0
        """adapter/ is not written before this step, because it may hold later weights than a replayed step's."""
        self._checkpoint_every = config.learner.checkpoint_every
        self.monitor = monitor
        self._best = Best(self.folder)
        self._metrics_file = MetricsFile(self.folder.metrics)

    async def snapshot(self) -> Adapter:
        """Returns a float32 copy of the trainer's weights."""
        return await run_in_thread(self.trainer.snapshot)

    async def mend_best(self) -> None:
        """Sets a damaged best/ aside, and refills it with the best of the steps that still have a checkpoint."""
        if await run_in_thread(self._best.set_aside_if_damaged):
            await self.ledger.call(lambda ledger: restore_best(self.folder, ledger, self.trainer.peft_config))

    async def finish_step(self, line: Mapping[str, Any], fates: Mapping[str, Fate], adapter: Adapter) -> None:
        """Records a step's metrics and its problems' fates, and saves the weights that it led to."""
        await self.ledger.call(Ledger.finish_step, line["step"], fates, line)
        self.step = line["step"]
        self.monitor.record_step(line)
        self.save_adapter(adapter)
        if self.step % self._checkpoint_every == 0:
            await self.writer.save_checkpoint(self.step)

    def save_adapter(self, adapter: Adapter) -> None:
        """Queues a write of adapter/, with the weights of the last finished step."""
        if self.step >= self.first_saved_step or not self.folder.adapter.exists():
            self.writer.save_adapter(adapter)

    async def finish_evaluation(self, step: int, metrics: Mapping[str, Any], adapter: Adapter | None) -> None:
        """Records an evaluation, and keeps its weights in best/ if they are the best so far."""
        if adapter is not None:
            await run_in_thread(self._best.offer, step, metrics, adapter, self.trainer.peft_config)
        await self.ledger.call(Ledger.set_evaluation, step, metrics)
        await self.ledger.call(self._metrics_file.amend, step)
        self.monitor.record_evaluation(step, metrics)

    async def rebuild_metrics_file(self) -> None:
        await self.ledger.call(self._metrics_file.rebuild)

    async def append_to_metrics_file(self) -> None:
        """Writes the lines of the finished steps whose evaluation, if they have one, has ended."""
        await self.ledger.call(self._metrics_file.append)

    async def stop_waiting_for_evaluation(self, step: int) -> None:
        await self.ledger.call(self._metrics_file.stop_waiting, step)

    async def save(self) -> None:
        """Checkpoints the last finished step, and waits until all files are written."""
        await self.writer.save_checkpoint(self.step)
        await self.writer.flush()
