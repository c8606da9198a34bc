"""One agent's messages, and the tokens that it sees them as."""

import asyncio
from collections.abc import Sequence

from asyncrl.data.rows import as_messages, as_prompt
from asyncrl.images.messages import images_of, is_place
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.types import Message, ModelInput


class Conversation:
    """`tell` and `hear` alternate."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._messages: list[Message] = []
        self._prompt = ModelInput()
        self._action: Sequence[int] = ()

    def tell(self, messages: str | Sequence[Message]) -> ModelInput:
        """The prompt for the next reply."""
        news = as_messages(messages) if self._messages else as_prompt(messages)
        news = list(map(self._as_it_is_now, news))
        if self._messages and self._renderer.history == "exact":
            self._prompt = self._renderer.continue_prompt(self._prompt, self._action, self._messages[:-1], news)
        else:
            self._prompt = self._renderer.build_generation_prompt([*self._messages, *news])
        self._messages += news
        return self._prompt

    async def telling(self, messages: str | Sequence[Message]) -> ModelInput:
        """The same, and off the event loop where there may be images to decode."""
        return await asyncio.to_thread(self.tell, messages) if self._renderer.images.sees else self.tell(messages)

    def hear(self, action: Sequence[int], is_cut: bool) -> Reply:
        message, _ = self._renderer.parse_response(action, self._prompt)
        self._action = action
        self._messages.append(message)
        return Reply(message["content"], message.get("reasoning_content", ""), is_cut)

    def _as_it_is_now(self, message: Message) -> Message:
        """An environment may go on drawing on a picture that it has shown."""
        images = [each if is_place(each) else self._renderer.images.measured(each) for each in images_of([message])]
        return message | {"images": images} if images else message
