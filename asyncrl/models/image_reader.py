"""A model's own processor: the tokens and the pixels that it makes of an image. It loads no weights."""

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image

from asyncrl.images.chunks import ImageChunk
from asyncrl.images.reading import open_image, read_image
from asyncrl.runtime.errors import ProblemError, UserError, first_line, suggestion
from asyncrl.types import ModelInput


class ImageReader:
    """A text model has one too, which refuses every image. Any thread may use it."""

    def __init__(self, model: str, folder: Path | None = None, arguments: Mapping[str, Any] | None = None) -> None:
        self._model, self._folder, self.arguments, self.sees = model, folder, dict(arguments or {}), bool(folder)
        self._lock = threading.RLock()
        self._alive = WeakValueDictionary[str, ImageChunk]()  # so that a group's episodes decode and hold one copy
        self._layout_for = lru_cache(4096)(self._lay_out)
        if self.arguments and not folder:
            raise UserError(f'image_args is set, and "{model}" reads only text. Remove it.')
        if self.arguments:
            self._layout_for((64, 64))

    @property
    def placeholder(self) -> int:
        """The token that a chat template writes for an image."""
        return int(self._processor.tokenizer.convert_tokens_to_ids(self._processor.image_token))

    def measured(self, source: Any) -> ImageChunk:
        """With its length, and known to decode."""
        if not self.sees:
            raise ProblemError(f'it has an image, and "{self._model}" reads only text. Name a vision-language model.')
        image = read_image(source)
        with self._lock:
            if (known := self._alive.get(image.digest)) is None:
                known = self._alive[image.digest] = replace(image, expected_tokens=len(self.layout(image)))
        if image.expected_tokens not in (None, known.length):
            raise ProblemError(
                f"an image has expected_tokens = {image.expected_tokens}, and this model makes {known.length} of it. "
                "Leave that out, or give the renderer the same image_args."
            )
        return known

    def measure(self, prompt: ModelInput) -> ModelInput:
        return ModelInput(tuple(self.measured(c) if isinstance(c, ImageChunk) else c for c in prompt.chunks))

    async def measuring(self, prompt: ModelInput) -> ModelInput:
        has_images = any(isinstance(chunk, ImageChunk) for chunk in prompt.chunks)
        return await asyncio.to_thread(self.measure, prompt) if has_images else prompt

    def layout(self, image: ImageChunk) -> list[int]:
        """The tokens that the processor writes in its place. They depend only on its size."""
        return self._layout_for(open_image(image).size)

    def inputs(self, image: ImageChunk) -> dict[str, Any]:
        """The model's, for this image and no text."""
        return self._process(open_image(image))

    def resized(self, image: ImageChunk) -> Image.Image:
        """To the size that one of Qwen's processors gives it. Another such processor then finds nothing to resize."""
        viewed, own = open_image(image), self._processor.image_processor
        if (grid := self._process(viewed).get("image_grid_thw")) is None:
            return viewed
        _, rows, columns = grid[0].tolist()
        return viewed.resize((columns * own.patch_size, rows * own.patch_size), own.resample)

    def _lay_out(self, size: tuple[int, int]) -> list[int]:
        inputs = self._process(Image.new("RGB", size))
        if "token_type_ids" in inputs and inputs["token_type_ids"].any():
            raise ProblemError(
                f'the images of "{self._model}" attend in both directions, so they cannot be trained on.'
            )
        return list(inputs["input_ids"][0].tolist())

    def _process(self, image: Image.Image) -> dict[str, Any]:
        with self._lock:
            processor = self._processor
            try:
                found = processor(
                    text=[processor.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt"
                )
            except Exception as error:  # such as for an extreme shape
                advice = " Check image_args." * bool(self.arguments)
                raise ProblemError(
                    f"the model's processor refuses an image of {image.width} × {image.height}: "
                    f"{first_line(error).rstrip('.')}.{advice}"
                ) from None
        return {name: value for name, value in found.items() if name != "attention_mask"}

    @cached_property
    def _processor(self) -> Any:
        """Always on Pillow: with torchvision on only one side, the two would resize differently."""
        import transformers  # which a grader's process does without

        try:
            config = transformers.AutoConfig.from_pretrained(self._folder)
            processor = _without_video(transformers.PROCESSOR_MAPPING[type(config)]).from_pretrained(
                self._folder, backend="pil", trust_remote_code=False
            )
            own, _ = processor.image_processor, processor.image_token
        except Exception as error:  # transformers raises many kinds
            raise UserError(f'Cannot read the image processor of "{self._model}": {first_line(error)}') from None
        for key in self.arguments.keys() - (known := own.valid_kwargs.__annotations__.keys()):
            raise UserError(f'Unknown key "image_args.{key}". {suggestion(key, known)}')
        for key, value in self.arguments.items():
            if isinstance(getattr(own, key, None), bool) and not isinstance(value, bool):
                raise UserError(f"image_args.{key} is {value!r}. Write it as true or false.")
        try:
            processor.image_processor = type(own).from_dict(own.to_dict() | self.arguments)
        except (ValueError, TypeError) as error:
            raise UserError(f"image_args: {first_line(error)}") from None
        return processor


def _without_video(kind: Any) -> Any:
    """A video processor needs torchvision."""

    class Building(type):
        def __call__(cls, *parts: Any, **named: Any) -> Any:
            return super().__call__(*parts, **named, video_processor=None)

    class Still(kind, metaclass=Building):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != "video_processor"]

    return Still if "video_processor" in kind.get_attributes() else kind
