"""Encodes images for a language model. The vision tower is frozen, so each image is encoded once and cached.

No family's code is repeated here. The whole model is run on the image alone, and is stopped where it calls its
language model. What it hands over there is later spliced in wherever the image's tokens stand.
A suffix names a tensor's axes: B is for the batch, T for tokens, N for an image's tokens, L for layers, and H for the
hidden size.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.images.chunks import ImageChunk, images_in
from asyncrl.models.device import upload
from asyncrl.models.image_reader import ImageReader
from asyncrl.runtime.errors import ProblemError, UserError, first_line

_CACHE_BYTES = 1 << 30  # in main memory
_KNOWN_INPUTS = {"inputs_embeds", "position_ids", "cache_position", "visual_pos_masks", "deepstack_visual_embeds"}


@dataclass(frozen=True)
class EncodedImage:
    """What the language model is given for one image. Only Qwen's families have the two optional fields."""

    embeddings_N_H: Tensor
    position_offsets_3_N: Tensor | None
    """Each token's rotary position (time, row and column) minus its index in the image."""
    deepstack_L_N_H: Tensor | None
    """What is added to the outputs of the first layers."""

    @property
    def position_shift(self) -> int:
        """How far the image moves the rotary position of all that follows it, beyond its number of tokens."""
        if self.position_offsets_3_N is None:
            return 0
        length = len(self.embeddings_N_H)
        positions_3_N = self.position_offsets_3_N + torch.arange(length)
        return int(positions_3_N.max()) + 1 - length

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)


class ImageInputs(NamedTuple):
    """The images among the tokens of a forward pass, and how far earlier images shift each token's position."""

    images: Sequence[ImageChunk]
    tokens_B_T: NDArray[np.int64]
    shifts_B_T: NDArray[np.int64]


class _ReachedLanguageModel(Exception):
    """Ends the whole model's forward pass, and carries the inputs that it gave to the language model."""


class VisionEncoder:
    def __init__(
        self, whole_model: Any, language_model: Any, reader: ImageReader, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._whole_model = whole_model
        self._language_model = language_model
        self._reader = reader
        self._dtype = dtype
        self._device = device
        self._cache = OrderedDict[str, EncodedImage]()  # by digest, least recently used first
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._encoding_thread: int | None = None
        if reader.is_supported:
            language_model.register_forward_pre_hook(self._intercept, with_kwargs=True, prepend=True)

    def has(self, image: ImageChunk) -> bool:
        """Returns whether the image is in the cache."""
        return image.digest in self._cache

    def encoded(self, image: ImageChunk) -> EncodedImage:
        """Returns the image from the cache, and encodes it if it is not there."""
        with self._lock:
            if not self.has(image):
                self._cache[image.digest] = self._encode(image)
                self._cached_bytes += self._cache[image.digest].nbytes
            self._cache.move_to_end(image.digest)
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                _, evicted = self._cache.popitem(last=False)
                self._cached_bytes -= evicted.nbytes
            return self._cache[image.digest]

    def shifts(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """Returns how far earlier images shift the position of each token, and of one more that would follow."""
        shift_after = {}  # by the image's last token
        for image in images_in(tokens):
            shift_after[image.first_token + image.length - 1] = self.encoded(image).position_shift
        steps = np.zeros(len(tokens) + 1, np.int64)
        if shift_after:
            ids = np.asarray(tokens, np.int64)
            ends = np.flatnonzero(np.isin(ids, list(shift_after)))
            steps[ends + 1] = [shift_after[token] for token in ids[ends].tolist()]
        return steps.cumsum()

    def for_sequence(self, tokens: Sequence[int]) -> ImageInputs | None:
        """Returns the image inputs for a forward pass over one whole sequence, or None if it has no image."""
        images = images_in(tokens)
        return ImageInputs(images, np.array([tokens]), self.shifts(tokens)[None, :-1]) if images else None

    def inputs(self, tokens_B_T: Tensor, images: ImageInputs, positions_B_T: Tensor | None) -> dict[str, Any]:
        """Returns the language model's inputs, which take the place of its tokens and their positions."""
        embeddings_B_T_H = self._language_model.get_input_embeddings()(tokens_B_T.clamp(min=0))
        offsets_3_B_T = torch.tensor(images.shifts_B_T).repeat(3, 1, 1)
        deepstack_L_B_T_H = None
        for image in images.images:
            encoded = self.encoded(image)
            index_B_T = images.tokens_B_T - image.first_token
            rows_N, columns_N = np.nonzero((index_B_T >= 0) & (index_B_T < image.length))
            index_N = torch.from_numpy(index_B_T[rows_N, columns_N])
            rows, columns = upload([rows_N, columns_N], self._device)
            embeddings_B_T_H[rows, columns] = upload(encoded.embeddings_N_H[index_N], self._device)
            if encoded.position_offsets_3_N is not None:
                offsets_3_B_T[:, rows_N, columns_N] += encoded.position_offsets_3_N[:, index_N]
            if encoded.deepstack_L_N_H is not None:
                if deepstack_L_B_T_H is None:
                    layers = len(encoded.deepstack_L_N_H)
                    deepstack_L_B_T_H = embeddings_B_T_H.new_zeros(layers, *embeddings_B_T_H.shape)
                deepstack_L_B_T_H[:, rows, columns] = upload(encoded.deepstack_L_N_H[:, index_N], self._device)

        inputs = {"inputs_embeds": embeddings_B_T_H, "position_ids": positions_B_T}
        if offsets_3_B_T.any():
            if positions_B_T is None:
                positions_B_T = torch.arange(tokens_B_T.shape[1], device=self._device)
            inputs["position_ids"] = positions_B_T + upload(offsets_3_B_T, self._device)
        if deepstack_L_B_T_H is not None:
            rows, columns = upload(np.nonzero(images.tokens_B_T < 0), self._device)
            inputs["visual_pos_masks"] = tokens_B_T < 0
            inputs["deepstack_visual_embeds"] = list(deepstack_L_B_T_H[:, rows, columns])
        return inputs

    def _encode(self, image: ImageChunk) -> EncodedImage:
        inputs = {}
        for name, value in self._reader.inputs(self._reader.measured(image)).items():
            inputs[name] = value.to(self._device, self._dtype if value.is_floating_point() else None)
        self._encoding_thread = threading.get_ident()
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._whole_model(**inputs, use_cache=False)
        except _ReachedLanguageModel as reached:
            return _to_encoded_image(reached.args[0])
        except (RuntimeError, ValueError, IndexError) as error:
            if self._reader.arguments and not isinstance(error, torch.OutOfMemoryError):
                cause = first_line(error)
                raise UserError(f"the vision tower fails on an image ({cause}). Check image_args.") from None
            raise
        finally:
            self._encoding_thread = None
        raise ProblemError("this model's images cannot be trained on: it goes round its language model.")

    def _intercept(self, language_model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Stops the pass that encodes an image. The passes of other threads go on."""
        if self._encoding_thread == threading.get_ident():
            inputs = {name: value for name, value in kwargs.items() if isinstance(value, Tensor | dict | list | tuple)}
            raise _ReachedLanguageModel(inputs)


def _to_encoded_image(inputs: dict[str, Any]) -> EncodedImage:
    """Reads what the whole model gave to its language model. It refuses inputs that asyncrl could not splice in."""
    unknown = inputs.keys() - _KNOWN_INPUTS
    if unknown or "inputs_embeds" not in inputs:
        name = min(unknown, default="inputs_embeds")
        raise ProblemError(
            f"this model's images cannot be trained on: they reach its language model through {name}. See "
            "docs/data.md#images for the families that can."
        )
    embeddings_N_H = inputs["inputs_embeds"][0]
    offsets_3_N = None
    if "position_ids" in inputs and inputs["position_ids"].ndim == 3:
        offsets_3_N = inputs["position_ids"][-3:, 0].cpu() - torch.arange(len(embeddings_N_H))
    deepstack_L_N_H = None
    if deepstack := inputs.get("deepstack_visual_embeds"):
        deepstack_L_N_H = embeddings_N_H.new_zeros(len(deepstack), *embeddings_N_H.shape)
        deepstack_L_N_H[:, inputs["visual_pos_masks"][0]] = torch.stack(list(deepstack)).to(embeddings_N_H)
        deepstack_L_N_H = deepstack_L_N_H.cpu()
    return EncodedImage(embeddings_N_H.cpu(), offsets_3_N, deepstack_L_N_H)
