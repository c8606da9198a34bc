"""Stands in for the Cookbook's `renderers` module, with the model's own chat template behind it."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

import numpy as np

from asyncrl.models.files import PROCESSOR_FILES, ModelFiles, read_generation_end_tokens
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from asyncrl.types import Datum, Message, ModelInput

__all__ = ["TrainOnWhat", "get_renderer", "get_text_content"]


class TrainOnWhat(StrEnum):
    """Which of a conversation's replies are trained on."""

    LAST_ASSISTANT_MESSAGE = "last_assistant_message"
    ALL_ASSISTANT_MESSAGES = "all_assistant_messages"


def get_renderer(
    name: Any = None, tokenizer: Any = None, *, image_args: Mapping[str, Any] | None = None, **template_args: Any
) -> Renderer:
    """Returns a renderer that uses the model's own chat template. The tokenizer may be the only argument.

    `name` is accepted for code that was written for Tinker. It matters only if it contains "disable_thinking".
    """
    if tokenizer is None:
        if isinstance(name, str | None):
            raise UserError("Give it a tokenizer: get_renderer(tokenizer=get_tokenizer(MODEL)).")
        tokenizer = name
    if isinstance(name, str) and "disable_thinking" in name:
        template_args = {"enable_thinking": False} | template_args
    folder = Path(tokenizer.name_or_path).absolute()  # `get_tokenizer` leaves the model's folder there.
    has_processor = any((folder / file).exists() for file in PROCESSOR_FILES)
    images = ModelFiles(str(folder), None, image_args).images if has_processor or image_args else None
    end_tokens = [token for token in read_generation_end_tokens(folder) if token is not None]
    return Renderer(tokenizer, template_args, stop=end_tokens, images=images)


def get_text_content(message: Message) -> str:
    """Returns a message's text, without its reasoning or its images."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def conversation_to_datum(
    conversation: Sequence[Message],
    renderer: Renderer,
    max_length: int | None,
    train_on_what: str = TrainOnWhat.ALL_ASSISTANT_MESSAGES,
    reduction: Literal["none", "mean"] = "mean",
) -> Datum:
    """Returns the cross-entropy datum of a conversation's first `max_length` tokens. "mean" weights sum to 1."""
    if reduction not in ("none", "mean"):
        raise UserError('reduction is "none" or "mean".')
    model_input, all_weights = renderer.build_supervised_example(conversation, train_on_what)
    tokens = model_input.to_ints()[:max_length]
    while tokens and tokens[-1] < 0:  # The cut fell within an image.
        tokens.pop()
    weights = np.array(all_weights[1 : len(tokens)].tolist(), np.float32)
    if reduction == "mean" and weights.any():
        weights /= weights.sum()
    targets = [max(token, 0) for token in tokens[1:]]  # An image's tokens have no weight.
    return Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": targets, "weights": weights})
