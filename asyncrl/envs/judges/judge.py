"""The interface that every judge has, and the result of comparing two completions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from asyncrl.runtime.tasks import gather
from asyncrl.types import Metrics, Row


@dataclass(frozen=True)
class Match:
    """How far the judge prefers a to b, from 0 to 1, when a is shown first and when it is shown second."""

    shown_first: float = 0.5
    shown_second: float = 0.5

    @classmethod
    def from_scores(cls, score_a: float, score_b: float) -> "Match":
        """Returns the match between two completions that were scored separately. The higher score wins outright."""
        if score_a == score_b:
            return cls()
        preference = 1.0 if score_a > score_b else 0.0
        return cls(preference, preference)

    @property
    def preference(self) -> float:
        return (self.shown_first + self.shown_second) / 2

    @property
    def metrics(self) -> Metrics:
        """`position_bias` is 1 for a judge that always prefers what is shown first, and -1 for one that never does."""
        is_flipped = (self.shown_first - 0.5) * (self.shown_second - 0.5) < 0
        return {"position_bias": self.shown_first - self.shown_second, "judge_flipped": 1.0 if is_flipped else 0.0}


class Judge(ABC):
    """Scores and compares completions. A judge that fails raises an error: that is never a tie or a zero."""

    sees_pairs = True  # If False, it scores each completion alone, and the higher score wins a comparison.

    @abstractmethod
    async def score(self, completion: str, problem: Row) -> float:
        """Returns how good the completion is as a reply to the problem's prompt."""

    async def compare(self, a: str, b: str, problem: Row) -> float:
        """Returns 1 if `a` is the better completion, 0 if `b` is, or a number between: the mean over both orders."""
        match = await self._match(a, b, problem)
        return match.preference

    async def _match(self, a: str, b: str, problem: Row) -> Match:
        if a == b:
            return Match()
        if not self.sees_pairs:
            score_a, score_b = await gather([self.score(a, problem), self.score(b, problem)])
            return Match.from_scores(score_a, score_b)
        forward, backward = await gather([self._prefer(a, b, problem), self._prefer(b, a, problem)])
        return Match(forward, 1 - backward)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        """Returns how far the first completion is preferred, when the two are shown in this order."""
        raise NotImplementedError
