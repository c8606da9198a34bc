"""`asyncrl offline`: the learner's own update, on groups that were sampled before."""

import asyncio
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from asyncrl.algorithms.advantages import has_signal
from asyncrl.algorithms.losses import make_loss
from asyncrl.algorithms.sequences import traces
from asyncrl.algorithms.update import StepSettings, update
from asyncrl.config.env import EnvConfig
from asyncrl.config.stages import OfflineConfig
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.grading import Grader, as_typed
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Episode, Group
from asyncrl.runtime.errors import UserError
from asyncrl.stages import stored
from asyncrl.stages.plan import Figures, Picked, Plan
from asyncrl.stages.reading import Skips
from asyncrl.stages.stored import Stored
from asyncrl.store.result_cache import ResultCache, key_of
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

_AT_ONCE = 64


@dataclass(frozen=True)
class Replay:
    config: OfflineConfig
    has_logprobs: bool  # or else the starting policy stands in for the sampler

    def step(self, trainer: Trainer, reference: Adapter, batch: list[Group], learning_rate: float) -> Figures:
        config = self.config
        groups = batch if self.has_logprobs else _as_if_sampled(batch, trainer, reference)
        settings = StepSettings(
            learning_rate=learning_rate, optimizer=config.optimizer, loss=config.loss, advantage=config.advantage
        )
        return update(trainer, groups, settings, reference).metrics

    def evaluate(self, trainer: Trainer, reference: Adapter, batches: Iterator[list[Group]]) -> Figures:
        raise TypeError("offline RL holds nothing out: it has no sampler to measure a policy with")


async def plan(config: OfflineConfig, files: ModelFiles, journal: ResultCache | None) -> Plan:
    """Without a journal nothing is scored anew."""
    make_loss(config.loss)
    skips, is_run = Skips(), stored.is_run(config)
    groups = await asyncio.to_thread(stored.of_run if is_run else stored.of_file, config, files, skips)
    if config.rescore:
        try:
            grader = Grader(config.rescore)
            groups = await _rescored(groups, grader, config.rescore, journal, skips) if journal else groups
        except UserError as error:
            raise UserError(as_typed(str(error), "rescore")) from None
    skipped = skips.report("data", len(groups))
    if not (config.rescore and journal is None):
        groups, total = [each for each in groups if has_signal(each.group)], len(groups)
        if not groups:
            raise UserError(
                f"data: in none of the {total} groups do the rewards differ. Give a prompt several replies."
            )
        log.info("%d of %d groups have rewards that differ, and are trained on.", len(groups), total)
    checksum = zlib.crc32(str([each.checksum for each in groups]).encode())
    batches = Picked(range(len(groups)), lambda number: groups[number].group, checksum, config)
    return Plan(Replay(config, is_run), batches, skipped=skipped)


async def _rescored(
    groups: list[Stored], grader: Grader, settings: EnvConfig, journal: ResultCache, skips: Skips
) -> list[Stored]:
    """A group with a reply that cannot be scored is left out: a grader's failure is not a zero."""
    method, work, done = (
        key_of(settings.model_dump(), grader.binding.fingerprint),
        enumerate(groups),
        dict[int, Stored](),
    )

    async def scored(episode: Episode, row: dict[str, object]) -> Episode:
        if len(episode.turns) != 1:
            raise UserError("only an episode of one turn can be scored anew.")
        (turn,) = episode.turns
        if (key := key_of(method, row, turn.text, turn.truncated)) not in journal.results:
            journal.add(key, (await grader(turn.text, row, turn.truncated))[0])
        return episode.model_copy(update={"reward": journal.results[key]})

    async def score_on() -> None:
        for number, each in work:
            try:
                done[number] = each.with_episodes([await scored(*two) for two in zip(each.group.episodes, each.rows)])  # noqa: B905
            except Exception as error:
                skips.add(each.where, as_typed(grader.binding.explain(error), "rescore"))

    log.info("Scoring %d groups anew.", len(groups))
    async with grader.running(EngineProvider()), asyncio.TaskGroup() as tasks:
        for _ in range(_AT_ONCE):
            tasks.create_task(score_on())
    return [done[number] for number in sorted(done)]


def _as_if_sampled(groups: list[Group], trainer: Trainer, reference: Adapter) -> list[Group]:
    """Each episode has one turn."""
    data = [trace.datum for group in groups for trace in traces(group, [0.0] * len(group.episodes))]
    logprobs = iter(trainer.forward(data, reference))

    def filled(episode: Episode) -> Episode:
        (turn,) = episode.turns
        return episode.model_copy(
            update={"turns": [turn.model_copy(update={"logprobs": next(logprobs)[-len(turn.tokens) :]})]}
        )

    return [group.model_copy(update={"episodes": list(map(filled, group.episodes))}) for group in groups]
