"""A group's replies meet in a tournament. A held-out reply meets the base model's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from asyncrl.data.rows import prompt_of
from asyncrl.envs.aux_models.provider import ChatModel
from asyncrl.envs.chat import ChatEnv, ChatStep, RenderedChat
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.judges.tournament import pairings, tournament
from asyncrl.envs.tokens import Env, EnvGroupBuilder
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.types import Metrics, Row, Trajectory


class _Entry(ChatEnv):
    text = ""

    async def respond(self, reply: Reply) -> ChatStep:
        self.text = reply.text
        return ChatStep()


@dataclass
class Pairwise(EnvGroupBuilder):
    problem: Row
    renderer: Renderer
    group_size: int
    judge: Judge
    base: ChatModel
    matches: Annotated[int, Field(ge=1)] | None = None
    _entries: list[_Entry] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._pairs = pairings(max(2, self.group_size), self.matches)

    async def make_envs(self) -> Sequence[Env]:
        self._entries = [_Entry(self.problem) for _ in range(self.group_size)]
        return [RenderedChat(entry, self.renderer) for entry in self._entries]

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Env]
    ) -> list[tuple[float, Metrics]]:
        replies = [entry.text for entry in self._entries]
        if len(replies) > 1:
            standings = await tournament(self.judge, replies, self.problem, self._pairs)
            for env, standing in zip(env_group, standings, strict=True):
                env.excluded = standing.is_out
            return [(standing.share, standing.metrics) for standing in standings]
        rival = await self.base.reply(prompt_of(self.problem), seed=0)
        ours, _ = await tournament(self.judge, [*replies, rival.text], self.problem, self._pairs)
        return [(ours.share, ours.metrics | {"win": float(ours.share > 0.5), "tie": float(ours.share == 0.5)})]


KIND = Pairwise
