"""Scoring replies that are there already, by an environment's table and with no policy."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from asyncrl.config.env import EnvConfig
from asyncrl.data.rows import Fields, find_field
from asyncrl.envs.aux_models.provider import ModelProvider
from asyncrl.envs.aux_models.registry import AuxModels
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.function import RewardFunction
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.rendering.reasoning import split_reasoning
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Metrics, Row

_NAME = "graded"


class Grader:
    def __init__(self, settings: EnvConfig) -> None:
        self.binding = binding = EnvCode(_NAME, settings, Path.cwd())
        if "length" in settings.rewards or settings.truncation == "penalty":
            raise UserError("A length is counted in a model's tokens. Remove rewards.length, and the penalty.")
        self._function = RewardFunction(binding) if binding.is_function else None
        self._respond = self._function or _chat(binding)
        self._cast = AuxModels.of(binding, settings.sampling, None)

    @asynccontextmanager
    async def running(self, host: ModelProvider) -> AsyncIterator[None]:
        async with self._cast.running(host), self._function.running() if self._function else self.binding.set_up():
            yield

    async def __call__(self, completion: str, row: Row, truncated: bool) -> tuple[float, Metrics]:
        answer, reasoning = split_reasoning(completion)
        row = Fields(row)
        if field := self.binding.settings.prompt_field:
            row["prompt"] = find_field(row, [field], "prompt_field")
        step = await self._respond(Reply(answer, reasoning or "", truncated), row)
        return as_reward(step.reward), as_metrics(step.metrics)


def as_typed(message: str, table: str = "") -> str:
    """With the settings named as the user wrote them: in `table`, or in none."""
    own, whole = f"env.{_NAME}", f"{table}: " * bool(table)
    message = message.replace(f"{own}.", f"{table}." * bool(table)).replace(f"{own}: ", whole)
    return message.replace(f"{own} ", f"{table or 'The kind'} ")


def _chat(binding: EnvCode) -> Callable[[Reply, Row], Awaitable[ChatStep]]:
    if not binding.is_a(ChatEnv) or binding.wants("renderer"):
        raise UserError(
            f'"{binding.settings.kind}" needs a model. Name math, match, code, judged, a function or a ChatEnv.'
        )

    async def respond(reply: Reply, problem: Row) -> ChatStep:
        chat: Any = binding.call(binding.target, problem=problem, group_size=1, seed=0)
        chat.problem = getattr(chat, "problem", problem)
        step: ChatStep = await chat.respond(reply)
        return step

    return respond
