"""Begins and ends evaluations between steps. Their weights are kept on disk, so that they survive a restart."""

import logging

from asyncrl.learner.components import Components
from asyncrl.learner.evaluation import Evaluation
from asyncrl.learner.versions import PolicyVersion
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import counted
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.run import TrainingRun
from asyncrl.store.checkpoints import StepFiles
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, components: Components, run: TrainingRun) -> None:
        self.example: tuple[Problem, Group] | None = None
        """A problem and its group from the evaluation that ended last."""
        self.every = components.config.eval.every
        self._evaluations = components.evaluations
        self._publisher = components.publisher
        self._scheduler = components.scheduler
        self._sources = components.sources
        self._leaser = components.leaser
        self._stop_rules = components.stop_rules
        self._apply_limits = components.apply_limits
        self._reported_stalls: set[int] = set()  # by version
        self._run = run
        self._weights = StepFiles(run.folder.evaluating)

    @property
    def is_running(self) -> bool:
        return bool(self._evaluations.running)

    def is_due(self, step: int, is_last_step: bool) -> bool:
        if not self._evaluations.has_problems:
            return False
        return is_last_step or bool(self.every and step % self.every == 0)

    async def begin(self, version: PolicyVersion) -> None:
        """Begins to evaluate a published version, which must have the trainer's exact weights.

        Any earlier evaluation that has stalled ends now, so that they cannot pile up.
        """
        for stalled in self._evaluations.stalled(self._scheduler.overdue_seconds):
            missing = stalled.size - stalled.results.scored - stalled.results.failed
            log.warning(
                "The evaluation of step %d ends without %s that never came back.",
                stalled.step,
                counted(missing, "problem"),
            )
            self._leaser.give_up_evaluation(stalled.version)
        self.restart(version)
        await self._run.ledger.call(Ledger.set_evaluation, version.step, None)
        adapter = await version.adapter()
        await run_in_thread(self._weights.write, version.step, adapter.data)

    async def evaluate_current_weights(self) -> bool:
        """Begins to evaluate the last finished step, unless that has been done. Returns whether it began."""
        step = self._run.step
        recorded = await self._run.ledger.call(Ledger.evaluations, after=step - 1)
        if step in recorded or not self._evaluations.has_problems:
            return False
        version = self._publisher.latest
        if not version.is_exact:
            version = await self._publisher.create_version(step, await self._run.snapshot(), exact=True)
            self._publisher.publish(version)
        await self.begin(version)
        return True

    async def find_interrupted(self) -> list[PolicyVersion]:
        """Returns a new version for each evaluation that a restart cut short. One without its weights is given up."""
        versions = []
        recorded = await self._run.ledger.call(Ledger.evaluations)
        for step in [step for step, metrics in recorded.items() if metrics is None]:
            adapter = await self._read_weights(step)
            if adapter is None:
                folder = self._run.folder.evaluating
                log.warning("The evaluation of step %d is given up, because %s lacks its weights.", step, folder)
            if adapter is not None and self._evaluations.has_problems:
                versions.append(await self._publisher.create_version(step, adapter, exact=True))
            else:
                await self._run.ledger.call(Ledger.set_evaluation, step, {})
        await run_in_thread(self._remove_weights_except, {version.step for version in versions})
        return versions

    def restart(self, version: PolicyVersion) -> None:
        """Opens the held-out problems of an evaluation whose weights are on disk already."""
        self._evaluations.begin(version.step, version.number)
        self._publisher.pin(version.number)

    async def record_finished(self) -> None:
        """Records the evaluations that have ended, and keeps one that has stalled from holding up metrics.jsonl."""
        for stalled in self._evaluations.stalled(self._scheduler.overdue_seconds):
            if stalled.version not in self._reported_stalls:
                self._reported_stalls.add(stalled.version)
                await self._run.stop_waiting_for_evaluation(stalled.step)
                self._warn_of_stall(stalled)
        for evaluation in self._evaluations.take_finished():
            self._publisher.unpin(evaluation.version)
            adapter = await self._read_weights(evaluation.step)
            await self._run.finish_evaluation(evaluation.step, evaluation.metrics(), adapter)
            self._stop_rules.add_evaluation(evaluation.step, evaluation.metrics())
            self._apply_limits()
            self._reported_stalls.discard(evaluation.version)
            await run_in_thread(self._weights.remove, evaluation.step)
            self.example = evaluation.example or self.example

    def _warn_of_stall(self, evaluation: Evaluation) -> None:
        held = [pending for pending in self._scheduler.open.values() if pending.is_leased]
        problems = [pending.problem for pending in held if pending.problem.eval_version == evaluation.version]
        if problems:  # Otherwise it waits for a worker or for an outage to end, which is reported elsewhere.
            where = self._sources.of(problems[0]).where(problems[0].index)
            waiting = counted(len(problems), "problem")
            log.warning("The evaluation of step %d waits for %s, such as %s.", evaluation.step, waiting, where)

    async def _read_weights(self, step: int) -> Adapter | None:
        data = await run_in_thread(self._weights.read, step)
        # An earlier release may have written them, under the names of another class of the model.
        return Adapter(data).with_names(self._run.reference.tensor_names()) if data else None

    def _remove_weights_except(self, steps: set[int]) -> None:
        for step in set(self._weights.steps()) - steps:
            self._weights.remove(step)
