"""Environments that deal in messages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.envs.renderer import Renderer, Reply
from asyncrl.envs.rows import as_messages, as_prompt, prompt_of
from asyncrl.envs.tokens import Env, StepResult
from asyncrl.errors import UserError
from asyncrl.types import Message, Metrics, ModelInput, Row, StopCondition


@dataclass(frozen=True)
class ChatStep:
    """The answer to a reply. With `messages` (text is a user's message) the episode goes on; without, it ends."""

    reward: float = 0.0
    messages: str | Sequence[Message] | None = None
    metrics: Metrics = field(default_factory=dict)


class ChatEnv(ABC):
    """One episode, on one row."""

    def __init__(self, problem: Row) -> None:
        self.problem = problem

    async def start(self) -> str | Sequence[Message]:
        """The opening messages: by default, the row's prompt."""
        return prompt_of(self.problem)

    @abstractmethod
    async def respond(self, reply: Reply) -> ChatStep: ...


class RenderedChat(Env):
    """A chat at the token level. Each observation extends the last, token for token."""

    def __init__(self, chat: ChatEnv, renderer: Renderer) -> None:
        self._chat, self._renderer = chat, renderer
        self._messages: list[Message] = []
        self._prompt = ModelInput()

    async def initial_observation(self) -> tuple[ModelInput, StopCondition]:
        self._messages = as_prompt(await self._chat.start())
        self._prompt = self._renderer.build_generation_prompt(self._messages)
        return self._prompt, self._renderer.get_stop_sequences()

    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        message, _ = self._renderer.parse_response(action)
        reply = Reply(message["content"], message.get("reasoning_content", ""), extra["stop_reason"] == "length")
        step = await self._chat.respond(reply)
        if not isinstance(step, ChatStep):
            raise UserError(f"respond() returned {step!r:.80}. Return a ChatStep.")
        messages = [] if step.messages is None else as_messages(step.messages)
        if not messages:
            return StepResult(step.reward, True, metrics=step.metrics)
        self._prompt = self._renderer.continue_prompt(self._prompt, action, self._messages, messages)
        self._messages += [message, *messages]
        return StepResult(step.reward, False, self._prompt, self._renderer.get_stop_sequences(), step.metrics)
