"""A group of like episodes on one row."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.envs.chat import ChatEnv, RenderedChat
from asyncrl.envs.tokens import Env, EnvGroupBuilder
from asyncrl.envs.tools.tool import Tool
from asyncrl.rendering.renderer import Renderer
from asyncrl.types import Row


@dataclass(frozen=True)
class RowGroup(EnvGroupBuilder):
    """Each episode has its own copy of the row, so one that changes it misleads no other."""

    problem: Row
    size: int
    make: Callable[[Row], Env | ChatEnv]
    renderer: Renderer
    tools: Sequence[Callable[..., Any]] = ()  # beside a chat's own
    options: Mapping[str, Any] = field(default_factory=dict)

    async def make_envs(self) -> Sequence[Env]:
        return [self._make(copy.deepcopy(self.problem)) for _ in range(self.size)]

    def _make(self, row: Row) -> Env:
        env = self.make(row)
        if not isinstance(env, ChatEnv):
            return env
        if not hasattr(env, "problem"):  # its constructor need not call ChatEnv's
            env.problem = row
        supplied = {**self.options, "problem": env.problem}
        return RenderedChat(env, self.renderer, lambda: [Tool(each, supplied) for each in (*env.tools, *self.tools)])
