"""A reward function as a chat of one turn."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.pool.graders import Graders
from asyncrl.envs.scores import as_score
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.process import cores
from asyncrl.types import Message, Metrics, Row

_SECONDS = 60.0
_ASYNC_CALLS = 1024


class RewardFunction:
    """Its time begins when its turn does, so no answer suffers for the slow ones before it."""

    def __init__(self, binding: EnvCode) -> None:
        self._binding, settings = binding, binding.settings
        is_async = binding.is_async
        self._graders = None if is_async else Graders(binding)
        self._turns = asyncio.Semaphore(settings.graders or (_ASYNC_CALLS if is_async else min(16, max(2, cores()))))
        self._seconds = settings.grader_timeout or binding.own("SECONDS", _SECONDS)
        self._weights: Metrics = binding.own("WEIGHTS", {}) | settings.rewards
        if binding.kind.is_builtin:
            self._weigh({"correct": 0.0, **binding.own("WEIGHTS", {})})

    @property
    def is_full(self) -> bool:
        return self._turns.locked()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._graders is None:
            async with self._binding.set_up():
                yield
            return
        try:
            await self._graders.start()
            yield
        finally:
            await self._graders.close()

    async def __call__(self, reply: Reply, problem: Row) -> ChatStep:
        if reply.truncated and self._binding.settings.truncation == "zero":
            return ChatStep()
        score = await self._score(reply, problem)
        if isinstance(score, dict):
            return ChatStep(self._weigh(score), metrics=score)
        settings = self._binding.settings
        is_altered = settings.rewards or settings.truncation == "penalty"
        return ChatStep(self._weigh({"correct": score}), metrics={"correct": score} if is_altered else {})

    async def _score(self, reply: Reply, problem: Row) -> float | Metrics:
        binding = self._binding
        offered = {"completion": reply.text, "reasoning": reply.reasoning, "truncated": reply.truncated}
        wanted = {name: value for name, value in (offered | {"problem": problem}).items() if binding.wants(name)}
        async with self._turns:
            deadline = asyncio.timeout(None if math.isinf(self._seconds) else self._seconds)
            try:
                if self._graders:
                    return await self._graders.call(wanted, self._seconds)
                async with deadline:
                    return as_score(await binding.call(binding.target, **wanted))
            except TimeoutError:
                if not (self._graders or deadline.expired()):
                    raise
        if binding.kind.is_builtin and self._graders:  # whose own work is quick, so it is the answer that has no end
            return {"correct": 0.0, "format": 0.0, "timed_out": 1.0}
        raise UserError(
            f"the reward function was stopped after {self._seconds:g} s. If it needs longer, raise "
            f"env.{binding.name}.grader_timeout."
        )

    def _weigh(self, parts: Metrics) -> float:
        for name in self._binding.settings.rewards.keys() - parts.keys() - {"length"}:
            advice = suggestion(name, [*parts, "length"])
            raise UserError(f'env.{self._binding.name}.rewards weighs "{name}", which the reward lacks. {advice}')
        return sum(self._weights.get(name, 1.0) * value for name, value in parts.items())


class GradedOnce(ChatEnv):
    def __init__(self, problem: Row, binding: EnvCode, reward: RewardFunction) -> None:
        super().__init__(problem)
        self._binding, self._reward = binding, reward

    async def start(self) -> str | Sequence[Message]:
        hook = self._binding.hooks.get("prompt")
        return self._binding.call(hook, problem=self.problem) if hook else await super().start()

    async def respond(self, reply: Reply) -> ChatStep:
        return await self._reward(reply, self.problem)
