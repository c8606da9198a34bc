"""The training loop. The trainer works in a thread, so the sockets stay served; all else is on the event loop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from asyncrl.algorithms.update import StepSettings, UpdateResult, update
from asyncrl.config import Config
from asyncrl.envs.sources import Sources
from asyncrl.learner.buffer import Batch, RolloutBuffer
from asyncrl.learner.observer import Observer
from asyncrl.learner.parity import LogprobMismatch
from asyncrl.learner.workers import WorkerPool
from asyncrl.monitoring.progress import Progress
from asyncrl.protocol.group import Group
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.checkpoint_writer import CheckpointWriter
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import MetricsFile
from asyncrl.training.schedule import learning_rate
from asyncrl.training.trainer import Trainer
from asyncrl.types import Problem
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)


def planned_steps(config: Config, sources: Sources) -> int | None:
    problems = sum(source.count for source in sources.train.values())
    by_epochs = config.data_ends and math.ceil((config.epochs or 0) * problems / config.groups_per_step)
    return min(filter(None, (config.steps, by_epochs)), default=None)


class Loop:
    def __init__(
        self,
        config: Config,
        sources: Sources,
        folder: RunFolder,
        ledger: Ledger,
        intake: RolloutBuffer,
        fleet: WorkerPool,
        trainer: Trainer,
        reference: Adapter,
        progress: Progress,
        observer: Observer,
    ) -> None:
        self._config, self._ledger, self._intake, self._fleet = config, ledger, intake, fleet
        self._trainer, self._reference, self._progress = trainer, reference, progress
        self._observer, self._planned_steps = observer, planned_steps(config, sources)
        self._evaluates = bool(sources.held_out)
        self._metrics = MetricsFile(folder.metrics, ledger)
        self._keeper = CheckpointWriter(config, folder, ledger, trainer, intake.step)
        self._earlier_seconds = next((line["elapsed"] for line in ledger.step_metrics(intake.step - 1)), 0.0)
        self._last_step_end = self._waited = 0.0
        self._gaps = LogprobMismatch()  # since the last step
        self.example: tuple[Problem, Group] | None = None

    async def run(self, stop: asyncio.Event) -> bool:
        """Says whether the run reached its end."""
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._keeper.run())
            await self._train(stop)
            await self._keeper.flush()
            saving.cancel()
        return not stop.is_set()

    async def _train(self, stop: asyncio.Event) -> None:
        await self._resume()
        self._observer.state = "running"
        while not stop.is_set():
            began, self._observer.is_waiting = time.monotonic(), True
            await self._until(lambda: stop.is_set() or self._intake.has_batch or self._intake.is_drained)
            self._observer.is_waiting = False
            self._waited = time.monotonic() - max(began, self._fleet.first_lease or math.inf)
            if stop.is_set() or self._intake.is_drained:
                break
            await self._step(self._intake.take_batch(self._next_settings()))
        await self._keeper.checkpoint(self._intake.step)
        if not stop.is_set():
            await self._evaluate()
            await self._until(lambda: stop.is_set() or not self._intake.evaluations.running)

    async def _step(self, batch: Batch) -> None:
        began, settings = time.monotonic(), StepSettings.model_validate_json(batch.settings)
        outcome = await run_in_thread(update, self._trainer, batch.groups, settings, self._reference)
        gaps = self._take_gaps(batch, outcome)
        adapter = await self._snapshot()
        # From here to the next await is one moment to the workers: room for new leases comes with the new version.
        self._police(batch, gaps)
        version = self._publish(batch.step, adapter)
        line = self._line(batch, outcome, self._intake.step_published(batch), gaps)
        line |= {"version": version, "learning_rate": settings.learning_rate, **self._observer.pace}
        line |= self._timeline(began, batch)
        fates = {entry.problem.id: fate for entry, fate in zip(batch.entries, outcome.fates_P, strict=True)}
        self._ledger.finish_step(batch.step, fates, line)
        self._observer.step(line, batch, outcome.fates_P)
        self.example = batch.entries[0].problem, batch.groups[0]

        if self._intake.is_drained or (self._config.eval.every and batch.step % self._config.eval.every == 0):
            await self._evaluate()
        await self._keeper.save_adapter()
        self._metrics.append()
        if batch.step % self._config.learner.checkpoint_every == 0:
            await self._keeper.checkpoint(self._intake.step)

    async def _resume(self) -> None:
        """Take up the evaluations that were cut short, then publish the present weights, which so are the latest."""
        step, adapter = self._intake.step, await self._snapshot()
        await self._keeper.save_adapter()
        for earlier, metrics in self._ledger.evaluations().items():
            if metrics is None and self._evaluates and (weights := self._keeper.under_evaluation(earlier)):
                self._intake.evaluations.begin(earlier, self._publish(earlier, weights))
            elif metrics is None:
                self._ledger.set_evaluation(earlier, {})
        self._keeper.drop_evaluations(but=[each.step for each in self._intake.evaluations.running.values()])
        self._publish(step, adapter)
        if step == 0:
            await self._evaluate()
        self._metrics.rebuild()

    def _publish(self, step: int, adapter: Adapter) -> int:
        version = self._ledger.add_version(step, adapter.checksum)
        self._fleet.publisher.add(version, adapter, pinned=self._intake.evaluations.running)
        untrained = self._ledger.version(1)
        self._fleet.probes.offer(version, adapter, trained=not untrained or adapter.checksum != untrained.checksum)
        self._fleet.announce()
        return version

    async def _evaluate(self) -> None:
        """Begin on the latest version, unless its step has had its turn."""
        step, publisher = self._intake.step, self._fleet.publisher
        if self._evaluates and step not in self._ledger.evaluations(after=step - 1):
            version = max(publisher.adapters)
            if (exact := self._ledger.version(version)) and exact.checksum != publisher.adapters[version].checksum:
                version = self._publish(step, await self._snapshot())  # the latest has been quantised
            self._intake.evaluations.begin(step, version)
            self._fleet.announce()
            await self._keeper.begin_evaluation(step, publisher.adapters[version])

    async def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            self._fleet.changed.clear()
            await self._judge_probes()
            for evaluation in self._intake.evaluations.take_finished():
                await self._keeper.end_evaluation(evaluation.step, evaluation.metrics())
                self._metrics.amend(evaluation.step)
                self._observer.evaluation(evaluation.step, evaluation.metrics())
                self.example = evaluation.example or self.example
            if condition():
                return
            if self._intake.waits_for_data:
                self._progress.waiting_for_data(len(self._intake.admission.queued), self._config.groups_per_step)
            await self._fleet.changed.wait()

    async def _judge_probes(self) -> None:
        """Between steps, because it needs the trainer."""
        for worker, question in self._fleet.probes.answered():
            gaps = await run_in_thread(question.measure, worker, self._trainer)
            if self._fleet.probes.has_passed(worker):
                self._gaps.include(gaps)
            if reason := gaps.broken(self._config.dtype).get(worker):
                self._fleet.evict(worker, reason)
            else:
                self._fleet.approve(worker)

    def _take_gaps(self, batch: Batch, outcome: UpdateResult) -> LogprobMismatch:
        gaps, self._gaps, publisher = self._gaps, LogprobMismatch(), self._fleet.publisher
        if self._config.learner.deltas == "quantised":  # no token was sampled under exactly these weights
            return gaps
        trained = publisher.adapters[max(publisher.adapters)].checksum
        numbers = {number for group in batch.groups for number in group.versions.tolist()}
        same = [n for n in numbers if (version := self._ledger.version(n)) and version.checksum == trained]
        for group, trace, logprobs in outcome.before:
            gaps.add(batch.entries[group].worker or "", trace, logprobs, same)
        return gaps

    def _police(self, batch: Batch, gaps: LogprobMismatch) -> None:
        for worker, reason in gaps.broken(self._config.dtype).items():
            self._fleet.evict(worker, reason)
        like = next((group for group in batch.groups if group.turns), None)
        if like and batch.step % self._config.learner.probe_every == 0:
            self._fleet.probes.schedule(like)

    def _line(
        self, batch: Batch, outcome: UpdateResult, sampled: dict[str, float], gaps: LogprobMismatch
    ) -> dict[str, Any]:
        now = time.monotonic()
        start = self._fleet.first_lease or now  # steps that are done again after a restart come before any lease
        seconds, self._last_step_end = now - max(start, self._last_step_end), now
        if outcome.metrics["skipped_updates"]:
            log.warning("Step %d: the loss or its gradient was not finite, so the update was left out.", batch.step)
        return {
            "step": batch.step,
            "elapsed": self._earlier_seconds + now - start,
            **sampled,
            **outcome.metrics,
            "logprob_gap": gaps.mean(),
            "trained": outcome.fates_P.count("trained"),
            "no_signal": outcome.fates_P.count("no_signal"),
            "failed": sampled["failed"] + outcome.fates_P.count("failed"),
            **self._fleet.take_link_counts(),
            "tokens_per_second": sampled["sampled_tokens"] / seconds if seconds else None,
            "learner_wait": max(0.0, self._waited) / seconds if seconds else None,
            "rollout_wait": self._fleet.take_idle_share(),
        }

    def _timeline(self, began: float, batch: Batch) -> dict[str, float | None]:
        """On the clock of `elapsed`."""
        moments = {
            "training_began": began,
            **dict(zip(("sampling_began", "sampling_ended"), batch.sampled or (None, None), strict=True)),
        }
        start = self._fleet.first_lease
        return {
            name: None if start is None or moment is None else round(self._earlier_seconds + max(0, moment - start), 3)
            for name, moment in moments.items()
        }

    def _next_settings(self) -> str:
        config = self._config
        rate = learning_rate(config.optimizer, self._intake.step + 1, self._planned_steps)
        settings = StepSettings(
            learning_rate=rate, optimizer=config.optimizer, loss=config.loss, advantage=config.advantage
        )
        return settings.model_dump_json()

    async def _snapshot(self) -> Adapter:
        adapter = await run_in_thread(self._trainer.snapshot, self._config.dtype)
        await run_in_thread(lambda: adapter.checksum)
        return adapter
