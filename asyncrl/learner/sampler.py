"""The problems that are still to come: the data, less what the ledger says was drawn."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from asyncrl.config import Config
from asyncrl.data.followed import Followed
from asyncrl.envs.sources import Source, Sources
from asyncrl.learner.order import LONGEST_REST, EpochSampler, Mix, StreamSampler, order_seed
from asyncrl.learner.scheduler import PendingProblem
from asyncrl.protocol.group import Group
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem

FOLLOW_SECONDS = 1.0


class ProblemSampler:
    def __init__(self, config: Config, sources: Sources, ledger: Ledger, left_open: Iterable[PendingProblem]) -> None:
        self._config, self._ledger, self._left_open = config, ledger, deque(left_open)
        self._passes: dict[str, EpochSampler] = {}
        self._feeds: dict[str, tuple[StreamSampler, Followed]] = {}
        streams = {env: self._open(env, source) for env, source in sources.train.items()}
        self._mix = Mix(streams, {env: config.env[env].weight for env in streams})

    @property
    def is_ready(self) -> bool:
        return bool(self._left_open) or self._mix.is_ready

    @property
    def has_more(self) -> bool:
        """Now or later."""
        return bool(self._feeds) or self.is_ready

    def take(self, count: int) -> list[PendingProblem]:
        """At most so many. Their rows are not yet read."""
        tickets: list[PendingProblem] = []
        while len(tickets) < count and self.is_ready:
            tickets.append(
                self._left_open.popleft() if self._left_open else PendingProblem(Problem(*self._mix.take(), "null"))
            )
        return tickets

    def note(self, problem: Problem, group: Group) -> None:
        if (enough := self._config.env[problem.env].solved_at) is not None:
            solved = all(episode.reward >= enough for episode in group.episodes)
            self._passes[problem.env].note(problem.epoch, problem.index, solved)

    async def follow(self, on_news: Callable[[], None]) -> None:
        """Takes at most a tenth of the time, however many files there are."""
        while self._feeds:
            began = time.monotonic()
            for env, (feed, followed) in self._feeds.items():
                await run_in_thread(followed.scan)
                news = followed.take_up()
                feed.withdraw(news.removed)
                if news.added:
                    self._offer(env, list(news.added))
                    on_news()
            await asyncio.sleep(max(FOLLOW_SECONDS, 10 * (time.monotonic() - began)))

    def _open(self, env: str, source: Source) -> EpochSampler | StreamSampler:
        config = self._config
        seed = order_seed(config.seed, env) if source.env.shuffled else None
        if isinstance(source.problems, Followed):
            self._feeds[env] = StreamSampler(seed, config.epochs or 1), source.problems
            self._offer(env, list(source.indices))
            return self._feeds[env][0]
        last, drawn = self._ledger.drawn(env)
        passes = self._passes[env] = EpochSampler(source.count, seed, config.epochs, last, drawn)
        if (enough := config.env[env].solved_at) is not None:
            for epoch, index, lowest in self._ledger.lowest_rewards(env, last - 6 * LONGEST_REST):
                passes.note(epoch, index, lowest >= enough)
        return passes

    def _offer(self, env: str, indices: Sequence[int]) -> None:
        for epoch in range(self._config.epochs or 1):
            self._feeds[env][0].add(epoch, self._ledger.undrawn(env, epoch, indices))
