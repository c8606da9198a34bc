"""Environments that deal in messages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from asyncrl.data.rows import as_messages, prompt_of
from asyncrl.envs.tokens import Env, StepResult
from asyncrl.envs.tools.tool import Tool
from asyncrl.envs.tools.toolbox import Toolbox
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Message, Metrics, ModelInput, Row, StopCondition


@dataclass(frozen=True)
class ChatStep:
    """The answer to a reply. With `messages` (text is a user's message) the episode goes on; without, it ends."""

    reward: float = 0.0
    messages: str | Sequence[Message] | None = None
    metrics: Metrics = field(default_factory=dict)


class ChatEnv(ABC):
    """One episode, on one row."""

    tools: Sequence[Callable[..., Any]] = ()
    """A reply that calls any is answered with their results, and `respond` is given only the other replies."""
    unfinished: Mapping[str, float] = MappingProxyType({})
    """Metrics for an episode that runs out of budget, and so never gives those of its last step."""

    def __init__(self, problem: Row) -> None:
        self.problem = problem

    async def start(self) -> str | Sequence[Message]:
        """The opening messages: by default, the row's prompt."""
        return prompt_of(self.problem)

    @abstractmethod
    async def respond(self, reply: Reply) -> ChatStep: ...


class RenderedChat(Env):
    """A chat at the token level."""

    def __init__(self, chat: ChatEnv, renderer: Renderer, tools: Callable[[], Sequence[Tool]] = list) -> None:
        self._chat, self._renderer, self._tools = chat, renderer, tools
        self._has_answered = False

    async def initial_observation(self) -> tuple[ModelInput, StopCondition]:
        opening = await self._chat.start()  # which may yet set its tools
        self._toolbox = Toolbox(self._tools())
        self._renderer = self._renderer.with_tools(self._toolbox.schemas)
        self._conversation = Conversation(self._renderer)
        return await self._conversation.telling(opening), self._renderer.get_stop_sequences()

    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        reply = self._conversation.hear(action, extra["stop_reason"] == "length")
        calls = self._renderer.dialect.read(reply.text) if self._toolbox.schemas else []
        self._has_answered = not calls
        step = ChatStep(messages=await self._toolbox.answer(calls)) if calls else await self._respond(reply)
        if step.messages is None or not (messages := as_messages(step.messages)):
            return StepResult(step.reward, True, metrics=self._toolbox.metrics | step.metrics)
        prompt = await self._conversation.telling(messages)
        return StepResult(step.reward, False, prompt, self._renderer.get_stop_sequences(), step.metrics)

    async def cut_short(self) -> ChatStep:
        """An episode that is stopped among its tool calls has given no answer, and is graded as such."""
        step = ChatStep() if self._has_answered else await self._respond(Reply("", truncated=True))
        return replace(step, metrics={**self._chat.unfinished, **self._toolbox.metrics, **step.metrics})

    async def _respond(self, reply: Reply) -> ChatStep:
        step = await self._chat.respond(reply)
        if not isinstance(step, ChatStep):
            raise UserError(f"respond() returned {step!r:.80}. Return a ChatStep.")
        return step
