"""A prompt as /generate takes it. The server expands each image's placeholder with its own processor."""

import asyncio
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from asyncrl.images.chunks import ImageChunk
from asyncrl.images.reading import viewed_url
from asyncrl.models.image_reader import ImageReader
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import ModelInput


@dataclass
class Prompt:
    sent: list[int] = field(default_factory=list)
    expanded: list[int] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    placeholder: int | None = None

    def body(self, reply: list[int]) -> dict[str, Any]:
        tokens = self.sent + reply
        if not self.images:
            return {"input_ids": tokens}
        if tokens.count(self.placeholder or 0) != len(self.images):
            raise UserError("the model wrote the token that stands for an image, which SGLang would take for one.")
        return {"input_ids": tokens, "image_data": self.images, "return_prompt_token_ids": True}

    def require_read_as_sent(self, answer: dict[str, Any], reply: list[int]) -> None:
        """For some models it goes by way of text, and its processor may have other settings."""
        if self.images and answer.get("prompt_token_ids") != self.expanded + reply:
            raise UserError(
                f"SGLang made other tokens of a prompt with images ({answer['meta_info'].get('prompt_tokens')}) than "
                f"the learner would ({len(self.expanded + reply)}). Give it image_args as --mm-process-config "
                '\'{"image": {...}}\', or set rollout.engine = "torch".'
            )


class Prompts:
    def __init__(self, reader: ImageReader) -> None:
        self._reader, self._turn = reader, asyncio.Lock()
        self._prepared = WeakKeyDictionary[ImageChunk, tuple[str, list[int]]]()

    async def of(self, measured: ModelInput) -> Prompt:
        prompt = Prompt()
        for chunk in measured.chunks:
            if not isinstance(chunk, ImageChunk):
                if min(chunk.tokens, default=0) < 0:
                    raise ProblemError("the prompt holds only a part of an image.")
                prompt.sent += chunk.tokens
                prompt.expanded += chunk.tokens
                continue
            async with self._turn:
                if chunk not in self._prepared:
                    self._prepared[chunk] = await asyncio.to_thread(self._prepare, chunk)
            url, layout = self._prepared[chunk]
            prompt.placeholder = self._reader.placeholder
            prompt.sent.append(prompt.placeholder)
            prompt.expanded += layout
            prompt.images.append(url)
        return prompt

    def _prepare(self, image: ImageChunk) -> tuple[str, list[int]]:
        """The server would resize with other rounding, and under image_args would also tokenise the text anew."""
        return viewed_url(self._reader.resized(image)), self._reader.layout(image)
