"""Calls a reward function, and runs it as a chat of one turn."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.pool.grader_pool import GraderPool
from asyncrl.envs.scores import as_score
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.process import cores
from asyncrl.types import Message, Metrics, Row

_DEFAULT_TIMEOUT_SECONDS = 60.0
_DEFAULT_ASYNC_CALLS = 1024


class RewardFunction:
    """Calls a reward function with a limit on concurrency and on time, and weighs the parts of its result.

    An async function runs on the event loop, and any other in a pool of processes. A call's timeout starts when the
    call gets a slot, so a completion is never penalised for the slow ones ahead of it.
    """

    def __init__(self, code: EnvCode) -> None:
        settings = code.settings
        self._code = code
        self._pool = None if code.is_async else GraderPool(code)
        default_slots = _DEFAULT_ASYNC_CALLS if code.is_async else min(16, max(2, cores()))
        self._slots = asyncio.Semaphore(settings.graders or default_slots)
        seconds = settings.grader_timeout or code.builtin_constant("TIMEOUT_SECONDS", _DEFAULT_TIMEOUT_SECONDS)
        self._timeout: float | None = None if math.isinf(seconds) else seconds
        default_weights = code.builtin_constant("WEIGHTS", {})
        self._weights: Metrics = default_weights | settings.rewards
        if code.kind.is_builtin:  # Its parts are known, so a misspelt weight can be reported before the first call.
            self._reject_unknown_weights({"correct": 0.0, **default_weights})

    @property
    def is_full(self) -> bool:
        """Whether another call would have to wait for a slot."""
        return self._slots.locked()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the function's `setup` hook in the process that will call it, and its `teardown` hook on exit."""
        if self._pool is None:
            async with self._code.running():
                yield
            return
        try:
            await self._pool.start()
            yield
        finally:
            await self._pool.close()

    async def __call__(self, reply: Reply, problem: Row) -> ChatStep:
        """Returns a reply's reward, with its parts as the metrics."""
        settings = self._code.settings
        if reply.truncated and settings.truncation == "zero":
            return ChatStep()
        score = await self._score(reply, problem)
        if isinstance(score, dict):
            return ChatStep(self._weighted_sum(score), metrics=score)
        # A single number is reported as a metric only where it can differ from the reward.
        parts = {"correct": score}
        is_shaped = settings.rewards or settings.truncation == "penalty"
        return ChatStep(self._weighted_sum(parts), metrics=parts if is_shaped else {})

    async def _score(self, reply: Reply, problem: Row) -> float | Metrics:
        available: dict[str, Any] = {
            "completion": reply.text,
            "reasoning": reply.reasoning,
            "truncated": reply.truncated,
            "problem": problem,
        }
        arguments = {name: value for name, value in available.items() if self._code.takes(name)}
        async with self._slots:
            if self._pool is not None:
                return await self._call_in_pool(self._pool, arguments)
            return await self._call_async(arguments)

    async def _call_in_pool(self, pool: GraderPool, arguments: dict[str, Any]) -> float | Metrics:
        try:
            return await pool.call(arguments, self._timeout)
        except TimeoutError:
            if not self._code.kind.is_builtin:
                raise self._timeout_error() from None
            # A built-in grader's own work is quick, so it is the answer that takes too long to evaluate.
            return {"correct": 0.0, "format": 0.0, "timed_out": 1.0}

    async def _call_async(self, arguments: dict[str, Any]) -> float | Metrics:
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                return as_score(await self._code.call(self._code.target, **arguments))
        except TimeoutError:
            if not deadline.expired():  # The function raised this itself.
                raise
            raise self._timeout_error() from None

    def _timeout_error(self) -> UserError:
        return UserError(
            f"the reward function was stopped after {self._timeout or math.inf:g} s. If it needs longer, raise "
            f"env.{self._code.name}.grader_timeout."
        )

    def _weighted_sum(self, parts: Metrics) -> float:
        self._reject_unknown_weights(parts)
        return sum(self._weights.get(name, 1.0) * value for name, value in parts.items())

    def _reject_unknown_weights(self, parts: Metrics) -> None:
        for name in self._code.settings.rewards:
            if name not in parts and name != "length":
                advice = suggestion(name, [*parts, "length"])
                raise UserError(f'env.{self._code.name}.rewards weighs "{name}", which the reward lacks. {advice}')


class SingleTurnChat(ChatEnv):
    """An episode that ends when a reward function has scored the model's first answer."""

    def __init__(self, problem: Row, code: EnvCode, reward_function: RewardFunction) -> None:
        super().__init__(problem)
        self._code = code
        self._reward_function = reward_function

    async def start(self) -> str | Sequence[Message]:
        if hook := self._code.hooks.get("prompt"):
            messages: list[Message] = self._code.call(hook, problem=self.problem)
            return messages
        return await super().start()

    async def respond(self, reply: Reply) -> ChatStep:
        return await self._reward_function(reply, self.problem)
