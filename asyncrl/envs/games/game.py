"""What a user writes a game with."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from asyncrl.rendering.renderer import Reply
from asyncrl.types import Message, Metrics, Row


class Seat(ABC):
    """One player's place. The game need not know who holds it."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}  # reported if the policy holds it
        self._busy = asyncio.Lock()
        self._asking: set[asyncio.Task[Any] | None] = set()

    async def ask(self, messages: str | Sequence[Message], *, fresh: bool = False) -> Reply:
        """The player remembers what it was told and what it said, unless `fresh` starts it anew."""
        self._asking.add(task := asyncio.current_task())
        try:
            async with self._busy:
                await asyncio.sleep(0)  # so that a game of instant players can be timed out
                return await self._ask(messages, fresh)
        finally:
            self._asking.discard(task)

    def _leave(self) -> None:
        """When the game is over. `asyncio.gather` leaves the other players waiting when one fails."""
        for task in filter(None, self._asking):
            task.cancel()

    @abstractmethod
    async def _ask(self, messages: str | Sequence[Message], fresh: bool) -> Reply: ...


class Game(ABC):
    """One game, on one row."""

    roles: Sequence[str] = ()
    scripts: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """Scripted players, by the name that `opponents` and `seats` give them."""
    eval_opponents: Sequence[str] = ()
    """For a config that names none."""
    random: random.Random
    """This game's own, from when `play` begins. It draws the same in every evaluation."""

    def __init__(self, problem: Row) -> None:
        self.problem = problem

    @abstractmethod
    async def play(self, seats: Mapping[str, Seat]) -> float | Mapping[str, float]:
        """Gives each role's reward, or one that they all share."""
