"""`asyncrl offline`: the same update as online RL, on groups that were sampled earlier."""

import asyncio
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.algorithms.advantages import has_signal
from asyncrl.algorithms.losses import make_loss
from asyncrl.algorithms.sequences import build_sequences
from asyncrl.algorithms.step_settings import StepSettings
from asyncrl.algorithms.update import update
from asyncrl.config.env import EnvConfig
from asyncrl.config.stages import CqlOptions, OfflineConfig
from asyncrl.config.validation import validate
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.grading import Grader, as_typed
from asyncrl.images.chunks import shown
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Episode, Group
from asyncrl.rendering.reasoning import PROMPT_END_TOKENS
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import map_bounded
from asyncrl.stages.cql import CqlObjective
from asyncrl.stages.offline_data import StoredGroup, groups_from_file, groups_from_run, is_run_folder
from asyncrl.stages.plan import Figures, LazyBatches, Plan
from asyncrl.stages.reading import Skips, open_data
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.result_cache import ResultCache, key_of
from asyncrl.training.backend import TrainerBackend
from asyncrl.types import Ints, Row
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

_GROUPS_SCORED_AT_ONCE = 64
_OFFLINE_LOSSES = ("dro", "cql")


@dataclass(frozen=True)
class OfflineObjective:
    """The RL update. For groups that have no logprobs, the starting policy stands in for the sampler."""

    config: OfflineConfig
    has_logprobs: bool
    longest_reply: int

    def step(self, trainer: TrainerBackend, reference: Adapter, batch: list[Group], learning_rate: float) -> Figures:
        config = self.config
        # A teacher's advantage holds only for the policy that sampled, so the rewards alone count here.
        groups = [group.model_copy(update={"teacher_weight": 0.0}) for group in batch]
        if not self.has_logprobs:
            groups = _with_reference_logprobs(groups, trainer, reference)
        settings = StepSettings(
            learning_rate=learning_rate,
            optimizer=config.optimizer,
            loss=config.loss,
            advantage=config.advantage,
            max_tokens=self.longest_reply,
        )
        return update(trainer, groups, settings, reference).metrics

    def evaluate(self, trainer: TrainerBackend, reference: Adapter, batches: Iterator[list[Group]]) -> Figures:
        raise TypeError("offline RL holds nothing out: it has no sampler to measure a policy with")


async def plan(config: OfflineConfig, files: ModelFiles, cache: ResultCache | None) -> Plan:
    """Returns the plan. `cache` keeps the scores of [rescore]. Without one, the grader is loaded but never called."""
    cql = _cql_objective(config)
    if cql is None:
        make_loss(config.loss)  # A wrong loss is reported before the data is read.
    skips = Skips()
    has_logprobs = is_run_folder(config)
    encodings: dict[Path, str] = {}
    if has_logprobs:
        groups = await asyncio.to_thread(groups_from_run, config, files, skips)
        _warn_of_online_loss(config)
    else:
        file = await asyncio.to_thread(open_data, str(config.data), "data")
        groups = await asyncio.to_thread(groups_from_file, file, config, files, skips)
        encodings = file.encodings
    if config.rescore:
        try:
            grader = Grader(config.rescore)
            if cache is not None:
                # A file's replies were not sampled after our prompts, so those say nothing about their reasoning.
                decode = files.tokenizer.decode if has_logprobs else lambda tokens: ""
                groups = await _rescore(groups, grader, config.rescore, cache, skips, decode)
        except UserError as error:
            raise UserError(as_typed(str(error), "rescore")) from None
    skipped = skips.report("data", len(groups))
    has_final_rewards = not config.rescore or cache is not None
    if has_final_rewards:
        _require_rewards_that_differ(groups)
    if has_final_rewards and cql is None:
        groups = _keep_groups_with_signal(groups)
    checksums = [group.checksum for group in groups]
    checksum = zlib.crc32(str(checksums).encode())
    batches = LazyBatches(range(len(groups)), lambda index: groups[index].decompress(), checksum, config)
    objective = cql or OfflineObjective(config, has_logprobs, _longest_reply(groups, config))
    return Plan(objective, batches, skipped=skipped, encodings=encodings)


def _cql_objective(config: OfflineConfig) -> CqlObjective | None:
    if config.loss.name != "cql":
        return None
    return CqlObjective(config.optimizer, validate(CqlOptions, config.loss.options, "loss."))


def _warn_of_online_loss(config: OfflineConfig) -> None:
    """Warns of a loss that assumes fresh samples. A run's groups come from all its policies, not from this one."""
    if config.loss.name not in _OFFLINE_LOSSES:
        log.warning(
            'loss.name = "%s" is made for samples from a recent policy. On a whole run\'s groups, such a loss can end '
            'worse than no training. Use "dro", or measure the result with `asyncrl eval`.',
            config.loss.name,
        )


def _longest_reply(groups: list[StoredGroup], config: OfflineConfig) -> int:
    """Returns the length by which `loss.average = "constant"` divides. No other average needs this pass."""
    if config.loss.average != "constant":
        return 1
    return max(len(turn.tokens) for group in groups for turn in group.decompress().turns)


def _require_rewards_that_differ(groups: list[StoredGroup]) -> None:
    rewards = set()
    for group in groups:
        rewards |= {episode.reward for episode in group.decompress().episodes}
        if len(rewards) > 1:
            return
    raise UserError(
        "data: every reply has the same reward, and offline RL learns only where the rewards differ. Score the "
        "replies with [rescore]. A teacher's scores do not count here."
    )


def _keep_groups_with_signal(groups: list[StoredGroup]) -> list[StoredGroup]:
    kept = [group for group in groups if has_signal(group.decompress())]
    if not kept:
        raise UserError(
            f"data: in none of the {len(groups)} groups do the rewards differ. Give a prompt several replies."
        )
    log.info("%d of %d groups have rewards that differ, and are trained on.", len(kept), len(groups))
    return kept


async def _rescore(
    groups: list[StoredGroup],
    grader: Grader,
    settings: EnvConfig,
    cache: ResultCache,
    skips: Skips,
    decode: Callable[[list[int]], str],
) -> list[StoredGroup]:
    """Replaces the rewards. A group with a reply that cannot be scored is skipped: a grader's failure is not a zero."""
    grader_key = key_of(_scoring_settings(settings), grader.binding.fingerprint)

    async def rescore_episode(episode: Episode, row: Row, sequences: Iterator[Ints]) -> Episode:
        if len(episode.turns) != 1:
            raise UserError("only an episode of one turn can be scored anew.")
        [turn] = episode.turns
        prompt = next(sequences)[: -len(turn.tokens)]
        prompt_end = shown(prompt[-PROMPT_END_TOKENS:].tolist(), decode)
        key = key_of(grader_key, row, turn.text, turn.truncated)
        if key not in cache.results:
            reward, _ = await grader(turn.text, row, turn.truncated, prompt_end)
            cache.add(key, reward)
        return episode.model_copy(update={"reward": cache.results[key]})

    async def rescore_group(group: StoredGroup) -> StoredGroup:
        stored = group.decompress()
        sequences = stored.unfold()
        pairs = zip(stored.episodes, group.rows, strict=True)
        return group.with_episodes([await rescore_episode(episode, row, sequences) for episode, row in pairs])

    def skip(group: StoredGroup, error: Exception) -> None:
        if is_disk_full(error):  # The group is not at fault, and the session waits for space.
            raise error
        skips.add(group.where, as_typed(grader.binding.explain(error), "rescore"))

    log.info("Scoring %d groups anew.", len(groups))
    async with grader.running(EngineProvider()):
        return await map_bounded(rescore_group, groups, limit=_GROUPS_SCORED_AT_ONCE, on_error=skip)


def _scoring_settings(settings: EnvConfig) -> dict[str, object]:
    """Returns the settings by which scores are cached. Without later keys, they are the first release's."""
    later_keys: dict[str, Any] = {"sampling": settings.sampling.keys_left_out_of_checksums}
    if not settings.asyncrl:
        later_keys["asyncrl"] = True
    return settings.model_dump(exclude=later_keys)


def _with_reference_logprobs(groups: list[Group], trainer: TrainerBackend, reference: Adapter) -> list[Group]:
    """Returns the groups as if `reference` had sampled them. Each of their episodes has one turn."""
    data = []
    for group in groups:
        zero_advantages = [0.0] * len(group.episodes)
        data += [sequence.datum for sequence in build_sequences(group, zero_advantages)]
    logprobs_by_episode = iter(trainer.forward(data, reference))
    filled_groups = []
    for group in groups:
        episodes = []
        for episode in group.episodes:
            [turn] = episode.turns
            reply_logprobs = next(logprobs_by_episode)[-len(turn.tokens) :]
            turn = turn.model_copy(update={"logprobs": reply_logprobs})
            episodes.append(episode.model_copy(update={"turns": [turn]}))
        filled_groups.append(group.model_copy(update={"episodes": episodes}))
    return filled_groups
