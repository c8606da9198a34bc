"""A user's function as a judge."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from asyncrl.config.env import JudgeConfig
from asyncrl.config.validation import parameters
from asyncrl.envs.aux_models.provider import NoAnswer
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.scores import as_reward
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import call_user_function
from asyncrl.types import Row

_OFFERED = {"problem", "rubric", "principles"}


class FunctionJudge(Judge):
    def __init__(self, function: Callable[..., Any], settings: JudgeConfig) -> None:
        self._function, self._settings, self._seats = function, settings, asyncio.Semaphore(settings.concurrency)
        self._wanted = parameters(function)
        self.sees_pairs = "completion" not in self._wanted
        shown = {"a", "b"} if self.sees_pairs else {"completion"}
        required = {name for name, each in self._wanted.items() if each.default is each.empty}
        if shown - self._wanted.keys() or required - shown - _OFFERED:
            raise UserError(
                f"judge.function takes ({', '.join(self._wanted)}). Name its parameters as in judge(a, b, problem), or "
                "judge(completion, problem)."
            )
        for key in {"rubric", "principles"} - self._wanted.keys():
            if getattr(settings, key):
                raise UserError(f'judge.{key} has no effect, since judge.function has no parameter "{key}". Remove it.')

    @property
    def is_full(self) -> bool:
        return self._seats.locked()

    async def score(self, completion: str, problem: Row) -> float:
        if self.sees_pairs:
            raise UserError('judge.function compares two replies, and this kind scores one. Have it take "completion".')
        return await self._call(problem, completion=completion)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        if not 0 <= (preference := await self._call(problem, a=first, b=second)) <= 1:
            raise UserError(f"judge.function returned {preference:g}. Return 1 if a is better, 0 if b is, or between.")
        return preference

    async def _call(self, problem: Row, **replies: str) -> float:
        offered = {
            "problem": copy.deepcopy(problem),
            "rubric": self._settings.rubric,
            "principles": self._settings.principles,
        }
        wanted = {name: offered[name] for name in _OFFERED & self._wanted.keys()}
        async with self._seats:
            try:
                async with asyncio.timeout(self._settings.timeout) as deadline:
                    result = await call_user_function(self._function, **replies, **wanted)
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise NoAnswer(f"judge.function took more than judge.timeout = {self._settings.timeout:g} s.") from None
        if result is None:
            raise NoAnswer("judge.function returned None.")
        return as_reward(result)
