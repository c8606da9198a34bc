"""Turns an image into tokens and pixels with the model's own processor. It loads no weights."""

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
    """Reads images for one model, from any thread. A text model's reader has no folder, and refuses every image."""

    def __init__(self, model: str, folder: Path | None = None, arguments: Mapping[str, Any] | None = None) -> None:
        self.is_supported = folder is not None
        """Whether the model reads images."""
        self.arguments = dict(arguments or {})
        """The config's `image_args`."""
        self._model = model
        self._folder = folder
        self._lock = threading.RLock()
        self._in_use = WeakValueDictionary[str, ImageChunk]()  # With this, a group's episodes share one copy.
        self._tokens_for_size = lru_cache(4096)(self._compute_tokens)
        if self.arguments and not self.is_supported:
            raise UserError(f'image_args is set, and "{model}" reads only text. Remove it.')
        if self.arguments:
            self._tokens_for_size((64, 64))  # This raises if the processor refuses the arguments.

    @property
    def placeholder(self) -> int:
        """The token that a chat template writes for an image."""
        return int(self._processor.tokenizer.convert_tokens_to_ids(self._processor.image_token))

    def measured(self, source: Any) -> ImageChunk:
        """Returns the image with its length in tokens. It refuses one that does not decode."""
        if not self.is_supported:
            raise ProblemError(f'it has an image, and "{self._model}" reads only text. Name a vision-language model.')
        image = read_image(source)
        with self._lock:
            measured = self._in_use.get(image.digest)
            if measured is None:
                measured = replace(image, expected_tokens=len(self.layout(image)))
                self._in_use[image.digest] = measured
        if image.expected_tokens not in (None, measured.length):
            raise ProblemError(
                f"an image has expected_tokens = {image.expected_tokens}, and this model makes {measured.length} of "
                "it. Leave that out, or give the renderer the same image_args."
            )
        return measured

    def measure(self, prompt: ModelInput) -> ModelInput:
        """Returns the prompt with all of its images measured."""
        chunks = [self.measured(chunk) if isinstance(chunk, ImageChunk) else chunk for chunk in prompt.chunks]
        return ModelInput(tuple(chunks))

    async def measure_async(self, prompt: ModelInput) -> ModelInput:
        """Calls `measure` in a thread, if the prompt has images."""
        has_images = any(isinstance(chunk, ImageChunk) for chunk in prompt.chunks)
        return await asyncio.to_thread(self.measure, prompt) if has_images else prompt

    def layout(self, image: ImageChunk) -> list[int]:
        """Returns the tokens that the processor writes in the image's place. They depend only on its size."""
        return self._tokens_for_size(open_image(image).size)

    def inputs(self, image: ImageChunk) -> dict[str, Any]:
        """Returns the model's inputs for this image alone, with no text."""
        return self._process(open_image(image))

    def resized(self, image: ImageChunk) -> Image.Image:
        """Resizes the image as a Qwen processor does, so that another such processor finds nothing to resize."""
        opened = open_image(image)
        grid = self._process(opened).get("image_grid_thw")
        if grid is None:
            return opened
        _, rows, columns = grid[0].tolist()
        settings = self._processor.image_processor
        return opened.resize((columns * settings.patch_size, rows * settings.patch_size), settings.resample)

    def _compute_tokens(self, size: tuple[int, int]) -> list[int]:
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
                inputs = processor(
                    text=[processor.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt"
                )
            except Exception as error:  # A processor raises many kinds, such as for an extreme shape.
                advice = " Check image_args." if self.arguments else ""
                raise ProblemError(
                    f"the model's processor refuses an image of {image.width} × {image.height}: "
                    f"{first_line(error).rstrip('.')}.{advice}"
                ) from None
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    @cached_property
    def _processor(self) -> Any:
        """The processor, always on Pillow. With torchvision on only one side, worker and learner would disagree."""
        import transformers  # A grader's process imports this module, and does without transformers.

        try:
            config = transformers.AutoConfig.from_pretrained(self._folder)
            processor_class = _without_video(transformers.PROCESSOR_MAPPING[type(config)])
            processor = processor_class.from_pretrained(self._folder, backend="pil", trust_remote_code=False)
            image_processor = processor.image_processor
            _ = processor.image_token  # This raises if it has none.
        except Exception as error:  # transformers raises many kinds.
            raise UserError(f'Cannot read the image processor of "{self._model}": {first_line(error)}') from None
        processor.image_processor = _with_arguments(image_processor, self.arguments)
        return processor


def _with_arguments(image_processor: Any, arguments: dict[str, Any]) -> Any:
    """Returns a copy of the image processor with `image_args` applied."""
    known = image_processor.valid_kwargs.__annotations__.keys()
    for key, value in arguments.items():
        if key not in known:
            raise UserError(f'Unknown key "image_args.{key}". {suggestion(key, known)}')
        if isinstance(getattr(image_processor, key, None), bool) and not isinstance(value, bool):
            raise UserError(f"image_args.{key} is {value!r}. Write it as true or false.")
    try:
        return type(image_processor).from_dict(image_processor.to_dict() | arguments)
    except (ValueError, TypeError) as error:
        raise UserError(f"image_args: {first_line(error)}") from None


def _without_video(processor_class: Any) -> Any:
    """Returns the processor's class without its video processor, which would need torchvision."""
    if "video_processor" not in processor_class.get_attributes():
        return processor_class

    class PassesNoVideoProcessor(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return super().__call__(*args, **kwargs, video_processor=None)

    class StillImageProcessor(processor_class, metaclass=PassesNoVideoProcessor):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in processor_class.get_attributes() if name != "video_processor"]

    return StillImageProcessor
