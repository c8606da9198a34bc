"""Begins and ends evaluations between steps. Their weights are kept on disk, so that they survive a restart."""

from asyncrl.learner.evaluation import Evaluations
from asyncrl.learner.publisher import Publisher
from asyncrl.learner.versions import PolicyVersion
from asyncrl.protocol.group import Group
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.run import TrainingRun
from asyncrl.store.checkpoints import StepFiles
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from asyncrl.weights.adapter import Adapter


class Evaluator:
    def __init__(self, every: int | None, evaluations: Evaluations, publisher: Publisher, run: TrainingRun) -> None:
        self.example: tuple[Problem, Group] | None = None
        """A problem and its group from the evaluation that ended last."""
        self._every = every
        self._evaluations = evaluations
        self._publisher = publisher
        self._run = run
        self._weights = StepFiles(run.folder.evaluating)

    @property
    def is_running(self) -> bool:
        return bool(self._evaluations.running)

    def is_due(self, step: int, is_last_step: bool) -> bool:
        if not self._evaluations.has_problems:
            return False
        return is_last_step or bool(self._every and step % self._every == 0)

    async def begin(self, version: PolicyVersion) -> None:
        """Begins to evaluate a published version, which must have the trainer's exact weights."""
        self.restart(version)
        await self._run.ledger.call(Ledger.set_evaluation, version.step, None)
        adapter = await version.adapter()
        await run_in_thread(self._weights.write, version.step, adapter.data)

    async def evaluate_current_weights(self) -> None:
        """Begins to evaluate the last finished step, unless that has been done."""
        step = self._run.step
        recorded = await self._run.ledger.call(Ledger.evaluations, after=step - 1)
        if step in recorded or not self._evaluations.has_problems:
            return
        version = self._publisher.latest
        if not version.is_exact:
            version = await self._publisher.create_version(step, await self._run.snapshot(), exact=True)
            self._publisher.publish(version)
        await self.begin(version)

    async def find_interrupted(self) -> list[PolicyVersion]:
        """Returns a new version for each evaluation that a restart cut short. One without its weights is given up."""
        versions = []
        recorded = await self._run.ledger.call(Ledger.evaluations)
        for step in [step for step, metrics in recorded.items() if metrics is None]:
            adapter = await self._read_weights(step)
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
        for evaluation in self._evaluations.take_finished():
            self._publisher.unpin(evaluation.version)
            adapter = await self._read_weights(evaluation.step)
            await self._run.finish_evaluation(evaluation.step, evaluation.metrics(), adapter)
            await run_in_thread(self._weights.remove, evaluation.step)
            self.example = evaluation.example or self.example

    async def _read_weights(self, step: int) -> Adapter | None:
        data = await run_in_thread(self._weights.read, step)
        # An earlier release may have written them, under the names of another class of the model.
        return Adapter(data).with_names(self._run.reference.tensor_names()) if data else None

    def _remove_weights_except(self, steps: set[int]) -> None:
        for step in set(self._weights.steps()) - steps:
            self._weights.remove(step)
