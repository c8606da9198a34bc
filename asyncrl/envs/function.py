"""A reward function as a chat of one turn."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asyncrl.config.validation import parameters
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.renderer import Reply
from asyncrl.errors import as_ordinary
from asyncrl.types import Row

SUPPLIED = ("completion", "problem", "reasoning", "truncated")
_THREADS = 32


class RewardFunction:
    """Called with those of `SUPPLIED` that it names, and its options."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self._wanted = parameters(function).keys() & SUPPLIED
        self._threads = asyncio.Semaphore(_THREADS)

    async def __call__(self, reply: Reply, problem: Row) -> Any:
        offered = dict(zip(SUPPLIED, (reply.text, problem, reply.reasoning, reply.truncated), strict=True))
        arguments = {name: offered[name] for name in self._wanted} | dict(self._options)
        if inspect.iscoroutinefunction(self._function):
            return await self._function(**arguments)
        async with self._threads:
            # A thread for each call, so that one which never returns takes nothing from the others.
            thread = ThreadPoolExecutor(1, "reward")
            calling = thread.submit(self._in_thread, arguments)
            thread.shutdown(wait=False)
            reward = await asyncio.wrap_future(calling)
        return await reward if inspect.isawaitable(reward) else reward

    def _in_thread(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self._function(**arguments)
        except StopIteration as error:  # a future cannot hold one, and would never be done
            raise as_ordinary(error) from None


class GradedOnce(ChatEnv):
    def __init__(self, problem: Row, reward: RewardFunction) -> None:
        super().__init__(problem)
        self._reward = reward

    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(await self._reward(reply, self.problem))
