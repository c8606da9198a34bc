"""The message-level environment API, and the adapter that runs it as a token-level `Env`."""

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
    """A `ChatEnv`'s response to a reply. The episode goes on if it has `messages`, where text is a user message."""

    reward: float = 0.0
    messages: str | Sequence[Message] | None = None
    metrics: Metrics = field(default_factory=dict)


class ChatEnv(ABC):
    """One episode of a chat, on one row."""

    tools: Sequence[Callable[..., Any]] = ()
    """A reply that calls these is answered with their results. `respond` receives only the other replies."""
    unfinished: Mapping[str, float] = MappingProxyType({})
    """The metrics of an episode that runs out of budget, and so never reports those of its last step."""

    def __init__(self, problem: Row) -> None:
        self.problem = problem

    async def start(self) -> str | Sequence[Message]:
        """Returns the first messages. By default they are the row's prompt."""
        return prompt_of(self.problem)

    @abstractmethod
    async def respond(self, reply: Reply) -> ChatStep:
        """Returns the reward for the model's reply, and the next messages if the episode goes on."""


class RenderedChat(Env):
    """Runs a `ChatEnv` as a token-level `Env`: it renders messages, parses replies and runs tool calls."""

    def __init__(self, chat: ChatEnv, renderer: Renderer, make_tools: Callable[[], Sequence[Tool]] = list) -> None:
        self._chat = chat
        self._renderer = renderer
        self._make_tools = make_tools
        self._last_reply_was_answer = False  # A reply is an answer if it calls no tool.

    async def initial_observation(self) -> tuple[ModelInput, StopCondition]:
        messages = await self._chat.start()
        self._toolbox = Toolbox(self._make_tools())  # This comes after start(), which may set the chat's tools.
        self._renderer = self._renderer.with_tools(self._toolbox.schemas)
        self._conversation = Conversation(self._renderer)
        prompt = await self._conversation.add_messages_async(messages)
        return prompt, self._renderer.get_stop_sequences()

    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        reply = self._conversation.add_reply(action, extra["stop_reason"] == "length")
        calls = self._conversation.last_calls
        self._last_reply_was_answer = not calls
        if calls:
            step = ChatStep(messages=await self._toolbox.run_calls(calls))
        else:
            step = await self._respond(reply)
        messages = [] if step.messages is None else as_messages(step.messages)
        if not messages:
            return StepResult(step.reward, episode_done=True, metrics=self._toolbox.metrics | step.metrics)
        return StepResult(
            step.reward,
            episode_done=False,
            next_observation=await self._conversation.add_messages_async(messages),
            next_stop_condition=self._renderer.get_stop_sequences(),
            metrics=step.metrics,
        )

    async def finish_out_of_budget(self) -> ChatStep:
        """Returns the last reward and metrics of an episode that ran out of budget.

        An episode that was stopped after a tool call has given no answer, so it is graded on an empty, truncated one.
        """
        step = ChatStep()
        if not self._last_reply_was_answer:
            step = await self._respond(Reply("", truncated=True))
        return replace(step, metrics={**self._chat.unfinished, **self._toolbox.metrics, **step.metrics})

    async def _respond(self, reply: Reply) -> ChatStep:
        step = await self._chat.respond(reply)
        if not isinstance(step, ChatStep):
            raise UserError(f"respond() returned {step!r:.80}. Return a ChatStep.")
        return step
