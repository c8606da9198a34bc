"""Samples and scores held-out problems under one set of weights, with a worker's `GroupRunner` and no learner."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.engines.hosting import EngineProvider
from asyncrl.engines.policy import open_policy
from asyncrl.envs.sources import Source
from asyncrl.images.rows import abridged
from asyncrl.learner.scheduler import RETRIES
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import Failure, Lease
from asyncrl.rollout.runner import GroupRunner
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.tasks import map_bounded
from asyncrl.weights.adapter import Adapter

_ATTEMPTS = 1 + RETRIES["error"]
_LEASE_VERSION = 1  # It is the same for any weights, since `_FixedWeights` decides which are used.


@dataclass(frozen=True)
class Sample:
    """The outcome of one sample of one problem."""

    env: str
    index: int
    number: int
    """Which of the problem's samples this is, from 0."""
    row: object
    outcome: Group | Failure


@dataclass(frozen=True)
class _FixedWeights:
    """The runner's `Weights`, where the engine holds only one version."""

    version: int

    @asynccontextmanager
    async def using(self, version: int, pinned: bool) -> AsyncIterator[int]:
        yield self.version


async def sample_problems(
    config: Config,
    files: ModelFiles,
    sources: Mapping[str, Source],
    *,
    adapter: Adapter | None,
    context: int,
    samples: int,
    on_sample: Callable[[Sample], None],
) -> None:
    """Samples each problem `samples` times, and passes each outcome to `on_sample` as soon as it is known.

    Raises if an environment fails as many problems in a row as would stop a run.
    """
    environments = {name: source.env for name, source in sources.items()}
    failure_streaks = Counter[str]()
    async with AsyncExitStack() as stack:
        policy = await stack.enter_async_context(
            open_policy(
                files,
                adapter,
                rollout=config.rollout,
                lora=config.lora,
                dtype=config.dtype,
                context=context,
                max_lag=config.max_lag,
                longest_timeout=config.longest_timeout,
            )
        )
        for env in environments.values():
            await stack.enter_async_context(env.running(EngineProvider(policy.sample_base)))
        runner = GroupRunner(config, files, environments, policy.engine, _FixedWeights(policy.version), NullSink())

        async def sample_and_report(task: tuple[Source, int, int]) -> None:
            source, index, number = task
            sample = await _sample_problem(runner, source, index, number)
            on_sample(sample)
            if not isinstance(sample.outcome, Failure):
                failure_streaks[sample.env] = 0
                return
            failure_streaks[sample.env] += 1
            if failure_streaks[sample.env] >= config.learner.max_failures * samples:
                raise UserError(
                    f"Stopped, because all fail. The last was {source.where(index)}: {sample.outcome.reason}"
                )

        limit = max(config.rollout.max_groups, config.rollout.max_sequences)
        await map_bounded(sample_and_report, _tasks(sources, samples), limit=limit)


def _tasks(sources: Mapping[str, Source], samples: int) -> Iterator[tuple[Source, int, int]]:
    """Yields the source, the problem's index and the sample's number, for every sample to take."""
    for source in sources.values():
        for index in source.indices:
            for number in range(samples):
                yield source, index, number


async def _sample_problem(runner: GroupRunner, source: Source, index: int, number: int) -> Sample:
    """Takes one sample, with as many retries as a run allows.

    A lease's `attempt` goes into its seed. Each sample has its own range of attempts, so it has its own random
    numbers, and those are the same for any weights.
    """
    env = source.env.name
    try:
        row = source.row_json(index)
    except ProblemError as error:
        return Sample(env, index, number, None, Failure(reason=str(error), retry=False))
    first_attempt = number * _ATTEMPTS
    for attempt in range(first_attempt, first_attempt + _ATTEMPTS):
        lease = Lease(
            id="", attempt=attempt, env=env, epoch=0, index=index, row=row, version=_LEASE_VERSION, pinned=True
        )
        outcome = await runner.play(lease)
        if isinstance(outcome, Group) or not outcome.retry:
            break
    return Sample(env, index, number, json.loads(abridged(row)), outcome)
