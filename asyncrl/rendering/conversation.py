"""One agent's messages in an episode, and the tokens that the model sees for them."""

import asyncio
from collections.abc import Sequence

from asyncrl.data.prompts import without_prefill
from asyncrl.data.rows import as_messages, as_prompt
from asyncrl.images.messages import as_texts, images_of, is_place
from asyncrl.model_input import continued
from asyncrl.rendering.abridged_chat import AbridgedChat
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.rendering.tool_calls import Call
from asyncrl.types import Message, ModelInput


class Conversation:
    """Builds the prompt for each turn. Calls to `add_messages` and `add_reply` must alternate."""

    def __init__(self, renderer: Renderer) -> None:
        self.last_calls: list[Call] = []
        """The tool calls in the last reply, if the renderer offers tools."""
        self.transcript: list[Message] = []
        """Every message so far, with the system prompt, each reply's calls parsed, and "[image]" for each image."""
        self._renderer = renderer
        self._messages: list[Message] = []
        self._abridged: AbridgedChat | None = None  # It is used if the history keeps the sampled tokens.
        self._prompt = ModelInput()
        self._prefill: list[int] = []  # The start of the next reply, which the first messages gave.
        self.last_reply_tokens: list[int] = []

    def add_messages(self, messages: str | Sequence[Message]) -> ModelInput:
        """Adds the environment's messages, and returns the prompt for the next reply.

        If the first messages end with one of the assistant's, the model continues it.
        """
        given = as_messages(messages)
        added = given if self._messages else as_prompt(without_prefill(given))
        added = [self._with_images_captured(message) for message in added]
        self.transcript += as_texts(added if self._messages else self._renderer.with_system_prompt(added))
        if self._abridged:
            text = self._abridged.add_turn(self._messages[-1], added)
            self._prompt = self._renderer.continue_with_text(
                self._prompt, self.last_reply_tokens, text, added, self._renderer.context
            )
        else:
            self._prompt = self._renderer.prompt_within([*self._messages, *added], self._renderer.context)
            if self._renderer.history == "exact":
                self._abridged = AbridgedChat(self._renderer, added)
        self._messages += added
        if len(added) == len(given):
            return self._prompt
        self._prefill = self._renderer.encode_prefill(self._prompt, given[-1]["content"])
        return continued(self._prompt, self._prefill)

    async def add_messages_async(self, messages: str | Sequence[Message]) -> ModelInput:
        """Calls `add_messages`, in a thread if there may be images to decode."""
        if self._renderer.images.is_supported:
            return await asyncio.to_thread(self.add_messages, messages)
        return self.add_messages(messages)

    def add_reply(self, tokens: Sequence[int], is_truncated: bool) -> Reply:
        """Adds the reply that the model sampled, and returns it as text, together with any start that it was given."""
        tokens = [*self._prefill, *tokens]
        self._prefill = []
        split, _ = self._renderer.split_response(tokens, self._prompt)
        tool_format = self._renderer.tool_format
        self.last_calls = tool_format.parse(split.actions) if self._renderer.tools else []
        # Where the template allows, the history keeps a call as the text that was sampled, even a malformed one.
        keeps_text = split.actions == split.answer and not tool_format.needs_calls
        self.last_reply_tokens = tokens
        self._messages.append(tool_format.reply_message(split, [] if keeps_text else self.last_calls))
        self.transcript.append(tool_format.reply_message(split, self._well_formed_calls()))
        return Reply(split.answer, split.reasoning or "", is_truncated)

    def _well_formed_calls(self) -> list[Call]:
        """Returns the last calls, unless one is malformed. The transcript then has the reply as the text that it is."""
        return [] if any(call.fault for call in self.last_calls) else self.last_calls

    def _with_images_captured(self, message: Message) -> Message:
        """Encodes the message's images at once, because an environment may go on drawing on one that it has shown."""
        images = [image if is_place(image) else self._renderer.images.measured(image) for image in images_of([message])]
        return message | {"images": images} if images else message
