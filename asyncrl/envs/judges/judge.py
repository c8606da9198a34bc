"""What every judge can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from asyncrl.runtime.tasks import gather
from asyncrl.types import Metrics, Row


@dataclass(frozen=True)
class Match:
    """How far the judge prefers a to b, from 0 to 1, when a is shown first and when it is shown second."""

    shown_first: float = 0.5
    shown_second: float = 0.5

    @property
    def preference(self) -> float:
        return (self.shown_first + self.shown_second) / 2

    @property
    def metrics(self) -> Metrics:
        """The bias is 1 for a judge that always takes what is shown first, and -1 for one that never does."""
        flipped = (self.shown_first - 0.5) * (self.shown_second - 0.5) < 0
        return {"position_bias": self.shown_first - self.shown_second, "judge_flipped": float(flipped)}


class Judge(ABC):
    """A judge that fails raises. That is never a tie or a zero."""

    sees_pairs = True  # or else it scores each reply alone, and the higher score wins

    @abstractmethod
    async def score(self, completion: str, problem: Row) -> float:
        """How good a reply to the row's prompt is."""

    async def compare(self, a: str, b: str, problem: Row) -> float:
        """From 1 if `a` is the better reply to 0 if `b` is, as the mean over both orders."""
        return (await self._match(a, b, problem)).preference

    async def _match(self, a: str, b: str, problem: Row) -> Match:
        if a == b:
            return Match()
        if not self.sees_pairs:
            return by_scores(*await gather(self.score(each, problem) for each in (a, b)))
        forward, backward = await gather([self._prefer(a, b, problem), self._prefer(b, a, problem)])
        return Match(forward, 1 - backward)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        """How far the first is preferred, in this one order."""
        raise NotImplementedError


def by_scores(a: float, b: float) -> Match:
    return Match() if a == b else Match(float(a > b), float(a > b))
