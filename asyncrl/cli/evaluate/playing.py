"""Held-out problems, played by a worker's own player under one set of weights, with no learner."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from asyncrl.config import Config
from asyncrl.engines.hosting import EngineProvider
from asyncrl.engines.standalone import running_engine
from asyncrl.envs.sources import Source
from asyncrl.images.rows import abridged
from asyncrl.learner.scheduler import RETRIES
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import Failure, Lease
from asyncrl.rollout.runner import GroupRunner
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import BASE_VERSION
from asyncrl.weights.adapter import Adapter

_VERSION, _ATTEMPTS = 1, 1 + RETRIES["error"]


@dataclass(frozen=True)
class Sample:
    env: str
    index: int
    number: int
    row: object
    outcome: Group | Failure


@dataclass(frozen=True)
class _Fixed:
    loaded: int

    @asynccontextmanager
    async def using(self, version: int, pinned: bool) -> AsyncIterator[int]:
        yield self.loaded


async def play_all(
    config: Config,
    files: ModelFiles,
    sources: Mapping[str, Source],
    context: int,
    adapter: Adapter | None,
    samples: int,
    take: Callable[[Sample], None],
) -> None:
    environments = {name: source.env for name, source in sources.items()}
    work = ((source, index, n) for source in sources.values() for index in source.indices for n in range(samples))
    streaks = dict.fromkeys(sources, 0)

    async def play_on(player: GroupRunner, work: Iterator[tuple[Source, int, int]]) -> None:
        for source, index, number in work:
            take(sample := await _play(player, source, index, number))
            streaks[sample.env] = streaks[sample.env] + 1 if isinstance(sample.outcome, Failure) else 0
            if isinstance(sample.outcome, Failure) and streaks[sample.env] >= config.learner.max_failures * samples:
                raise UserError(
                    f"Stopped, because all fail. The last was {source.where(index)}: {sample.outcome.reason}"
                )

    async with running_engine(config, files, context) as engine, AsyncExitStack() as stack:
        weights = _Fixed(_VERSION if adapter else BASE_VERSION)
        player = GroupRunner(config, files, environments, engine, weights, NullSink())
        if adapter:
            await engine.load(_VERSION, adapter)
        for env in environments.values():
            await stack.enter_async_context(env.running(EngineProvider(partial(engine.sample, version=BASE_VERSION))))
        async with asyncio.TaskGroup() as players:
            for _ in range(max(config.rollout.max_groups, config.rollout.max_sequences)):
                players.create_task(play_on(player, work))


async def _play(player: GroupRunner, source: Source, index: int, number: int) -> Sample:
    """The attempt's number seeds it, so that each sample has its own random numbers: the same for any weights."""
    name = source.env.name
    try:
        row = source.row_json(index)
    except ProblemError as error:
        return Sample(name, index, number, None, Failure(reason=str(error), retry=False))
    for attempt in range(number * _ATTEMPTS, (number + 1) * _ATTEMPTS):
        lease = Lease(id="", attempt=attempt, env=name, epoch=0, index=index, row=row, version=_VERSION, pinned=True)
        if isinstance(outcome := await player.play(lease), Group) or not outcome.retry:
            break
    return Sample(name, index, number, json.loads(abridged(row)), outcome)
