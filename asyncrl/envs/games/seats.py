"""Who can hold a seat: the policy, another model, or a script."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from asyncrl.config.validation import parameters
from asyncrl.data.rows import as_messages, as_prompt
from asyncrl.envs.budget import Budget
from asyncrl.envs.games.game import Game, Seat
from asyncrl.envs.play import Policy
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Message, Transition

_SILENCES = 1000


class PolicySeat(Seat):
    """Its turns are an episode. Once its budget is spent it is silent, and the game judges that as it will."""

    def __init__(self, policy: Policy, episode: int, renderer: Renderer, budget: Budget) -> None:
        super().__init__()
        self._sample, self._renderer, self._budget = partial(policy, episode), renderer, budget
        self._conversation = Conversation(renderer)
        self.transitions: list[Transition] = []
        self.silences = 0

    async def _ask(self, messages: str | Sequence[Message], fresh: bool) -> Reply:
        if self.silences >= _SILENCES:
            raise UserError("the game keeps asking a player whose budget is spent. End it on a reply that is empty.")
        if not self.silences:
            self._conversation = Conversation(self._renderer) if fresh else self._conversation
            prompt = await self._conversation.telling(messages)
            if most := self._budget.next_reply(self.transitions, prompt):
                action = await self._sample(len(self.transitions), prompt, self._renderer.get_stop_sequences(), most)
                self.transitions.append(Transition(prompt, action, 0.0, False))
                return self._conversation.hear(action.tokens, action.stop_reason == "length")
        self.silences += 1
        return Reply("", truncated=True)


class OtherSeat(Seat):
    def __init__(self, speak: Callable[[list[Message]], Awaitable[Reply]]) -> None:
        super().__init__()
        self._speak = speak
        self._messages: list[Message] = []

    async def _ask(self, messages: str | Sequence[Message], fresh: bool) -> Reply:
        told = as_prompt(messages) if fresh or not self._messages else [*self._messages, *as_messages(messages)]
        reply = await self._speak(list(told))
        self._messages = [*told, {"role": "assistant", "content": reply.text}]
        return reply


async def scripted(script: Callable[..., Any], game: Game, role: str, messages: list[Message]) -> Reply:
    offered = {"game": game, "role": role, "messages": messages}
    required = {name for name, each in parameters(script).items() if each.default is each.empty}
    for name in required - offered.keys():
        raise UserError(f'the scripted player of {role} takes "{name}". It can be given: {", ".join(offered)}.')
    said = script(**{name: offered[name] for name in offered.keys() & parameters(script).keys()})
    said = await said if inspect.isawaitable(said) else said
    if not isinstance(said, str):
        raise UserError(f"the scripted player of {role} returned {said!r:.80}. Return text.")
    return Reply(said)
