"""Converts prompts to the form that /generate takes.

An image is sent as a data URL and one placeholder token, which the server expands with its own processor.
"""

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
    """A prompt as it is sent to the server, and as the server must read it."""

    input_ids: list[int] = field(default_factory=list)  # With one placeholder for each image.
    expanded: list[int] = field(default_factory=list)  # With all of each image's tokens, as the learner has them.
    image_urls: list[str] = field(default_factory=list)
    placeholder: int | None = None

    def body(self, completion: list[int]) -> dict[str, Any]:
        """Returns the fields of a /generate request that continues this prompt and the `completion` so far."""
        tokens = self.input_ids + completion
        if not self.image_urls:
            return {"input_ids": tokens}
        if tokens.count(self.placeholder or 0) != len(self.image_urls):
            raise UserError("the model wrote the token that stands for an image, which SGLang would take for one.")
        return {"input_ids": tokens, "image_data": self.image_urls, "return_prompt_token_ids": True}

    def require_read_as_sent(self, answer: dict[str, Any], completion: list[int]) -> None:
        """Raises `UserError` if the server expanded a prompt with images into other tokens than the learner would.

        That can happen because for some models it goes by way of text, and its processor may have other settings.
        """
        if not self.image_urls:
            return
        expected = self.expanded + completion
        if answer.get("prompt_token_ids") != expected:
            raise UserError(
                f"SGLang made other tokens of a prompt with images ({answer['meta_info'].get('prompt_tokens')}) than "
                f"the learner would ({len(expected)}). Give it image_args as --mm-process-config "
                '\'{"image": {...}}\', or set rollout.engine = "torch".'
            )


class Prompts:
    """Builds `Prompt`s. It prepares each image once, in a thread, and keeps the result while the image is in use."""

    def __init__(self, reader: ImageReader) -> None:
        self._reader = reader
        self._image_lock = asyncio.Lock()
        self._prepared = WeakKeyDictionary[ImageChunk, tuple[str, list[int]]]()

    async def of(self, model_input: ModelInput) -> Prompt:
        """Returns the prompt for an input whose images have been measured."""
        prompt = Prompt()
        for chunk in model_input.chunks:
            if isinstance(chunk, ImageChunk):
                url, image_tokens = await self._prepare(chunk)
                prompt.placeholder = self._reader.placeholder
                prompt.input_ids.append(prompt.placeholder)
                prompt.expanded += image_tokens
                prompt.image_urls.append(url)
            elif min(chunk.tokens, default=0) < 0:
                raise ProblemError("the prompt holds only a part of an image.")
            else:
                prompt.input_ids += chunk.tokens
                prompt.expanded += chunk.tokens
        return prompt

    async def _prepare(self, image: ImageChunk) -> tuple[str, list[int]]:
        """Returns an image's data URL, and the tokens that its placeholder must expand to."""
        async with self._image_lock:
            if image not in self._prepared:
                self._prepared[image] = await asyncio.to_thread(self._resize_and_encode, image)
        return self._prepared[image]

    def _resize_and_encode(self, image: ImageChunk) -> tuple[str, list[int]]:
        # The server would resize with other rounding, and under image_args it would also tokenise the text again.
        resized = self._reader.resized(image)
        return viewed_url(resized), self._reader.layout(image)
