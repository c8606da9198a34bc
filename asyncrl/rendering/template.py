"""A model's chat template, from messages to text."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from asyncrl.images.messages import in_parts
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message

_MARKER = f"REPLY{secrets.token_hex(8)}"
# transformers drops a content that is None, and by that DeepSeek-R1's template knows a tool call.
_KEEPING_NONE = (
    "{% set kept = namespace(all=[]) %}{% for each in messages %}"
    "{% set kept.all = kept.all + [dict({'content': none}, **each)] %}{% endfor %}{% set messages = kept.all %}"
)
IMAGE = f"IMAGE{secrets.token_hex(8)}"  # in a message's text, where the template is to write an image
QUESTION: Message = {"role": "user", "content": "Hello."}
ANY_REPLY: Message = {"role": "assistant", "content": _MARKER}


@dataclass(frozen=True)
class Template:
    """For a model that has none, a conversation is its messages' text with blank lines between."""

    tokenizer: Any
    arguments: Mapping[str, Any]
    wants_parts: bool = False  # also of a message that is only text

    def render(self, messages: Sequence[Message], tools: Sequence[Message] = (), generate: bool = True) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        messages = [self._in_parts(message) for message in messages]
        arguments = {**self.arguments, "tools": list(tools)} if tools else self.arguments
        if any(message["content"] is None for message in messages):
            source = self.tokenizer.get_chat_template(tools=list(tools) or None)
            arguments = {**arguments, "chat_template": _KEEPING_NONE + source}
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=generate, **arguments
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ProblemError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def around_reply(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), generate: bool = True
    ) -> tuple[str, str]:
        """The text before and after `ANY_REPLY`, which is one of the messages."""
        before, marker, after = self.render(messages, tools, generate).partition(_MARKER)
        if not marker:
            raise ProblemError("the model's chat template drops the assistant's replies. Mend the template.")
        return before, after

    def accepts(self, messages: Sequence[Message]) -> bool:
        """Whether it writes all of them."""
        try:
            text = self.render(messages)
        except ProblemError:
            return False
        return all(message["content"] in text for message in messages)

    def _in_parts(self, message: Message) -> Message:
        if not (text := message["content"]) or not (self.wants_parts or IMAGE in text):
            return message
        return message | {"content": in_parts(text, IMAGE, [{"type": "image"}] * text.count(IMAGE))}
