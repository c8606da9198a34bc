"""Applies a model's chat template, from messages to text."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from asyncrl.images.messages import in_parts
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message

# The markers are random, so that no message can spell them.
_REPLY_MARKER = f"REPLY{secrets.token_hex(8)}"
IMAGE_MARKER = f"IMAGE{secrets.token_hex(8)}"
"""Stands in a message's text where the template is to write an image."""

PROBE_QUESTION: Message = {"role": "user", "content": "Hello."}
"""A message that is rendered to find out what a template writes."""
MARKED_REPLY: Message = {"role": "assistant", "content": _REPLY_MARKER}
"""A reply that `ChatTemplate.split_at_reply` can find in the rendered text."""

# transformers drops a content that is None, but DeepSeek-R1's template recognises a tool call by it.
_RESTORE_NONE_CONTENT = (
    "{% set kept = namespace(all=[]) %}{% for each in messages %}"
    "{% set kept.all = kept.all + [dict({'content': none}, **each)] %}{% endfor %}{% set messages = kept.all %}"
)


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template. For a model that has none, the messages' texts are joined by blank lines."""

    tokenizer: Any
    arguments: Mapping[str, Any]
    needs_content_parts: bool = False
    """Whether even a message that is only text must be given as a list of parts."""

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), add_generation_prompt: bool = True
    ) -> str:
        """Returns the text, or raises `ProblemError` if the template refuses the messages."""
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        messages = [self._with_content_parts(message) for message in messages]
        arguments = dict(self.arguments)
        if tools:
            arguments["tools"] = list(tools)
        if any(message["content"] is None for message in messages):
            source = self.tokenizer.get_chat_template(tools=list(tools) or None)
            arguments["chat_template"] = _RESTORE_NONE_CONTENT + source
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **arguments
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ProblemError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def split_at_reply(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), add_generation_prompt: bool = True
    ) -> tuple[str, str]:
        """Returns the text before and after `MARKED_REPLY`'s content, which one of the messages must hold."""
        return split_at_marker(self.render(messages, tools, add_generation_prompt))

    def accepts(self, messages: Sequence[Message]) -> bool:
        """Returns whether the template writes every one of the messages."""
        try:
            text = self.render(messages)
        except ProblemError:
            return False
        return all((message["content"] or "") in text for message in messages)

    def _with_content_parts(self, message: Message) -> Message:
        text = message["content"]
        if not text or not (self.needs_content_parts or IMAGE_MARKER in text):
            return message
        image_parts = [{"type": "image"}] * text.count(IMAGE_MARKER)
        return message | {"content": in_parts(text, IMAGE_MARKER, image_parts)}


def split_at_marker(text: str) -> tuple[str, str]:
    """Returns the rendered text before and after `MARKED_REPLY`'s content."""
    before, *rest = text.split(_REPLY_MARKER)
    if not rest:
        raise ProblemError("the model's chat template drops the assistant's replies. Mend the template.")
    return before, rest[-1]


def without_shared_start(text: str, other: str) -> str:
    """Returns the rest of `text` from where it differs from `other`. A marker that both begin alike is kept whole."""
    shared = os.path.commonprefix([text, other])  # noqa: RUF071 (they are not paths)
    if shared != other:
        shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)
    return text.removeprefix(shared)
