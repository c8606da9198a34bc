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

_OPTIONAL_PARAMETERS = {"problem", "rubric", "principles"}


class FunctionJudge(Judge):
    """Calls `judge(a, b, ...)` to compare two completions, or `judge(completion, ...)` to score one."""

    def __init__(self, function: Callable[..., Any], settings: JudgeConfig) -> None:
        self._function = function
        self._settings = settings
        self._concurrency = asyncio.Semaphore(settings.concurrency)
        self._parameters = parameters(function)
        self.sees_pairs = "completion" not in self._parameters
        self._check_parameters()

    @property
    def is_full(self) -> bool:
        return self._concurrency.locked()

    async def score(self, completion: str, problem: Row) -> float:
        if self.sees_pairs:
            raise UserError('judge.function compares two replies, and this kind scores one. Have it take "completion".')
        return await self._call(problem, completion=completion)

    async def _prefer(self, first: str, second: str, problem: Row) -> float:
        preference = await self._call(problem, a=first, b=second)
        if not 0 <= preference <= 1:
            raise UserError(f"judge.function returned {preference:g}. Return 1 if a is better, 0 if b is, or between.")
        return preference

    def _check_parameters(self) -> None:
        always_passed = {"a", "b"} if self.sees_pairs else {"completion"}
        required = {name for name, parameter in self._parameters.items() if parameter.default is parameter.empty}
        not_accepted = always_passed - self._parameters.keys()
        never_passed = required - always_passed - _OPTIONAL_PARAMETERS
        if not_accepted or never_passed:
            raise UserError(
                f"judge.function takes ({', '.join(self._parameters)}). Name its parameters as in "
                "judge(a, b, problem), or judge(completion, problem)."
            )
        for key in ("rubric", "principles"):
            if getattr(self._settings, key) and key not in self._parameters:
                raise UserError(f'judge.{key} has no effect, since judge.function has no parameter "{key}". Remove it.')

    async def _call(self, problem: Row, **completions: str) -> float:
        available = {
            "problem": copy.deepcopy(problem),  # A function that changes its row must not mislead the next call.
            "rubric": self._settings.rubric,
            "principles": self._settings.principles,
        }
        requested = {name: value for name, value in available.items() if name in self._parameters}
        async with self._concurrency:
            try:
                async with asyncio.timeout(self._settings.timeout) as deadline:
                    result = await call_user_function(self._function, **completions, **requested)
            except TimeoutError:
                if not deadline.expired():  # The function raised it.
                    raise
                raise NoAnswer(f"judge.function took more than judge.timeout = {self._settings.timeout:g} s.") from None
        if result is None:
            raise NoAnswer("judge.function returned None.")
        return as_reward(result)
