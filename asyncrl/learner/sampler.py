"""Supplies the training problems that are still to come: the data, less what the ledger says has been drawn."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from asyncrl.config import Config
from asyncrl.data.followed import Followed
from asyncrl.envs.sources import Source, Sources
from asyncrl.learner.order import MAX_SKIPPED_EPOCHS, EpochSampler, StreamSampler, WeightedMix, order_seed
from asyncrl.learner.scheduler import PendingProblem
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import HEARTBEAT_SECONDS
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.types import NO_ROW, Problem

FOLLOW_SECONDS = 1.0

_GRACE_SECONDS = 5 * HEARTBEAT_SECONDS  # for a worker to reconnect, and claim what it held before a restart
_REMEMBERED_EPOCHS = 6 * MAX_SKIPPED_EPOCHS  # enough to find again how long a solved problem is skipped


class ProblemSampler:
    def __init__(self, ledger: Ledger, config: Config, sources: Sources, now: float) -> None:
        """Reads from the ledger where each environment stands. Problems that a restart left open come first."""
        self.lock = asyncio.Lock()
        """Hold this from drawing problems until the ledger has them: followed data does not change meanwhile."""
        self._config = config
        self._left_open = deque[PendingProblem]()
        for entry in ledger.unbatched():
            if not entry.stored and entry.problem.env in sources.train:
                self._left_open.append(PendingProblem(entry.problem, entry.setbacks, deadline=now + _GRACE_SECONDS))

        self._fixed: dict[str, EpochSampler] = {}
        self._streams: dict[str, StreamSampler] = {}
        self._followed: dict[str, Followed] = {}
        samplers = {env: self._open(ledger, env, source) for env, source in sources.train.items()}
        self._mix = WeightedMix(samplers, {env: config.env[env].weight for env in samplers})

    @property
    def is_ready(self) -> bool:
        """Whether a problem can be drawn now."""
        return bool(self._left_open) or self._mix.is_ready

    @property
    def has_more(self) -> bool:
        """Whether a problem can be drawn now or later."""
        return bool(self._streams) or self.is_ready

    def draw(self, most: int) -> list[PendingProblem]:
        """Returns the next problems, whose rows are not yet read."""
        drawn: list[PendingProblem] = []
        while len(drawn) < most and self.is_ready:
            if self._left_open:
                drawn.append(self._left_open.popleft())
            else:
                env, epoch, index = self._mix.take()
                drawn.append(PendingProblem(Problem(env, epoch, index, row=NO_ROW)))
        return drawn

    def record_result(self, problem: Problem, group: Group) -> None:
        """Notes whether the problem was solved, for an environment that sets `solved_at`."""
        solved_at = self._config.env[problem.env].solved_at
        if solved_at is not None:
            is_solved = all(episode.reward >= solved_at for episode in group.episodes)
            self._fixed[problem.env].record_result(problem.epoch, problem.index, is_solved)

    async def follow(self, ledger: LedgerThread, on_new_rows: Callable[[], None]) -> None:
        """Watches the followed data for new rows, in at most a tenth of the time however many files there are."""
        while self._followed:
            began = time.monotonic()
            for env, followed in self._followed.items():
                await run_in_thread(followed.scan)
                async with self.lock:
                    changes = followed.take_up()
                    self._streams[env].withdraw(changes.removed)
                    if changes.added:
                        undrawn = await ledger.call(self._undrawn_by_epoch, env, list(changes.added))
                        self._add_to_stream(env, undrawn)
                        on_new_rows()
            await asyncio.sleep(max(FOLLOW_SECONDS, 10 * (time.monotonic() - began)))

    def _open(self, ledger: Ledger, env: str, source: Source) -> EpochSampler | StreamSampler:
        config = self._config
        seed = order_seed(config.seed, env) if source.env.shuffled else None
        if isinstance(source.problems, Followed):
            self._followed[env] = source.problems
            self._streams[env] = StreamSampler(seed, config.epochs or 1)
            self._add_to_stream(env, self._undrawn_by_epoch(ledger, env, list(source.indices)))
            return self._streams[env]

        last_epoch, drawn = ledger.drawn(env)
        sampler = EpochSampler(source.count, seed, config.epochs, last_epoch, drawn)
        solved_at = config.env[env].solved_at
        if solved_at is not None:
            for epoch, index, lowest_reward in ledger.lowest_rewards(env, last_epoch - _REMEMBERED_EPOCHS):
                sampler.record_result(epoch, index, lowest_reward >= solved_at)
        self._fixed[env] = sampler
        return sampler

    def _undrawn_by_epoch(self, ledger: Ledger, env: str, indices: Sequence[int]) -> list[list[int]]:
        return [ledger.undrawn(env, epoch, indices) for epoch in range(self._config.epochs or 1)]

    def _add_to_stream(self, env: str, indices_by_epoch: Sequence[Sequence[int]]) -> None:
        for epoch, indices in enumerate(indices_by_epoch):
            self._streams[env].add(epoch, indices)
