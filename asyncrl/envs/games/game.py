"""The API that a user writes a game with."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from asyncrl.rendering.renderer import Reply
from asyncrl.types import Message, Metrics, Row


class Seat(ABC):
    """One player's place in a game. The game need not know whether the policy, another model or a script holds it."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}  # These are reported if the policy holds the seat.
        self._lock = asyncio.Lock()
        self._waiting_tasks: set[asyncio.Task[Any] | None] = set()

    async def ask(self, messages: str | Sequence[Message], *, fresh: bool = False) -> Reply:
        """Returns the player's reply. The player sees its earlier messages and replies too, unless `fresh` is true."""
        task = asyncio.current_task()
        self._waiting_tasks.add(task)
        try:
            async with self._lock:
                await asyncio.sleep(0)  # This lets a timeout interrupt a game whose players all reply at once.
                return await self._ask(messages, fresh)
        finally:
            self._waiting_tasks.discard(task)

    def _cancel_waiting_tasks(self) -> None:
        """Cancels unanswered calls when the game ends. If one player fails, `asyncio.gather` leaves the others."""
        for task in self._waiting_tasks:
            if task is not None:
                task.cancel()

    @abstractmethod
    async def _ask(self, messages: str | Sequence[Message], fresh: bool) -> Reply:
        """Returns the player's reply. Only one call runs at a time."""


class Game(ABC):
    """One game, on one row."""

    roles: Sequence[str] = ()
    """The names of the seats."""
    scripts: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """Scripted players, by the names that the `opponents` and `seats` settings use."""
    eval_opponents: Sequence[str] = ()
    """The opponents in evaluation, for a config that names none."""
    random: random.Random
    """This game's own generator, which is set before `play`. It draws the same numbers in every evaluation."""

    def __init__(self, problem: Row) -> None:
        self.problem = problem

    @abstractmethod
    async def play(self, seats: Mapping[str, Seat]) -> float | Mapping[str, float]:
        """Plays the game, and returns each role's reward or one reward that they all share."""
