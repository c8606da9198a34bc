"""A stage's loop. A step is fixed by its place in the data, so after a crash those since the checkpoint come again."""

import asyncio
import json
import logging
import math
import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from asyncrl.config.stages import StageConfig, SupervisedConfig
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.checkpoint_writer import CheckpointWriter
from asyncrl.stages.observer import Observer
from asyncrl.stages.plan import Batches, Figures, Plan
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import MetricsFile
from asyncrl.training.schedule import learning_rate
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """After a step: how far into which epoch."""

    step: int = 0
    epoch: int = 0
    taken: int = 0

    @classmethod
    def after(cls, step: int, ledger: Ledger, batches: Batches) -> Self:
        place = cls(**json.loads(ledger.step_settings(step)))
        return place if place.taken < batches.count else cls(step, place.epoch + 1)  # the data may have shrunk

    def following(self, batches: Batches) -> "Place":
        if self.taken + batches.size < batches.count:
            return Place(self.step + 1, self.epoch, self.taken + batches.size)
        return Place(self.step + 1, self.epoch + 1)

    def last_step(self, config: StageConfig, batches: Batches) -> int:
        """One epoch, unless the config says otherwise."""
        if config.steps and not config.epochs:
            return config.steps
        whole, rest = (math.ceil(left / batches.size) for left in (batches.count, batches.count - self.taken))
        epochs = (config.epochs or 1) - self.epoch
        last = self.step + (rest + (epochs - 1) * whole if epochs > 0 else 0)
        return min(last, config.steps or last)


class Loop:
    def __init__(
        self,
        config: StageConfig,
        plan: Plan,
        place: Place,
        ledger: Ledger,
        trainer: Trainer,
        reference: Adapter,
        observer: Observer,
    ) -> None:
        self._config, self._plan, self._ledger, self._observer = config, plan, ledger, observer
        self._trainer, self._reference, self.place = trainer, reference, place
        self._last_step, folder = place.last_step(config, plan.train), RunFolder(config.run_dir)
        self._every = config.eval.every if isinstance(config, SupervisedConfig) else 0
        self._metrics, self._keeper = (
            MetricsFile(folder.metrics, ledger),
            CheckpointWriter(config, folder, ledger, trainer, place.step),
        )
        self._elapsed = next((line["elapsed"] for line in ledger.step_metrics(place.step - 1)), 0.0)

    async def run(self, stop: asyncio.Event) -> bool:
        """Says whether the run reached its end."""
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._keeper.run())
            await self._keeper.save_adapter()
            self._metrics.rebuild()
            await self._evaluate(stop)
            while self.place.step < self._last_step and not stop.is_set():
                await self._step()
                await self._evaluate(stop)
                self._metrics.append()
            await self._keeper.checkpoint(self.place.step)
            await self._keeper.flush()
            saving.cancel()
        return not stop.is_set()

    async def _step(self) -> None:
        began, before, batches = time.monotonic(), self.place, self._plan.train
        place = before.following(batches)
        rate = learning_rate(self._config.optimizer, place.step, self._last_step)
        try:
            batch = await run_in_thread(batches.take, before.epoch, before.taken)
        except UserError:  # of a user's data set, which is to be mended without losing the steps so far
            await self._keeper.checkpoint(before.step)
            await self._keeper.flush()
            raise
        figures = await run_in_thread(self._plan.objective.step, self._trainer, self._reference, batch, rate)
        await self._keeper.save_adapter()
        self._elapsed += (seconds := time.monotonic() - began)
        if figures["skipped_updates"]:
            log.warning("Step %d: the loss or its gradient was not finite, so the update was left out.", place.step)
        line = {"step": place.step, "elapsed": self._elapsed, "epoch": place.epoch + place.taken / batches.count}
        line |= {"rows": len(batch), **_finite(figures), "learning_rate": rate}
        line["tokens_per_second"] = (figures["computed_tokens"] or 0) / seconds
        self._ledger.record_step(place.step, [], json.dumps(asdict(place)))
        self._ledger.finish_step(place.step, {}, line)
        self._observer.step(line)
        self.place = place
        if place.step % self._config.learner.checkpoint_every == 0:
            await self._keeper.checkpoint(place.step)

    async def _evaluate(self, stop: asyncio.Event) -> None:
        """If it is due. One that is stopped is done again on resuming."""
        step, batches = self.place.step, self._plan.held_out
        is_due = step in (0, self._last_step) or (self._every and step % self._every == 0)
        if not (batches and is_due) or self._ledger.evaluations(after=step - 1).get(step):
            return
        taken = (batches.take(None, at) for at in range(0, batches.count, batches.size) if not (at and stop.is_set()))
        figures = await run_in_thread(self._plan.objective.evaluate, self._trainer, self._reference, taken)
        if not stop.is_set():
            metrics = {f"eval_{name}": v for name, v in (_finite(figures) | {"test": batches.checksum}).items()}
            await self._keeper.offer(step, metrics, await run_in_thread(self._trainer.snapshot))
            self._ledger.set_evaluation(step, metrics)
            self._metrics.amend(step)
            self._observer.evaluation(step, metrics)


def _finite(figures: Figures) -> dict[str, Any]:
    return {name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()}
