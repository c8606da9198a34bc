"""Giving a language model its images. The vision tower is frozen, so each is encoded once and kept.

No family's code is repeated here. The whole model is run on the image alone, and stopped where it calls its language
model. What it hands over there is then spliced in wherever the image's tokens stand.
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

from asyncrl.images.chunks import ImageChunk, ImageToken, images_in
from asyncrl.models.image_reader import ImageReader
from asyncrl.runtime.errors import ProblemError, UserError, first_line

_KEPT_BYTES = 1 << 30  # in main memory
_UNDERSTOOD = {"inputs_embeds", "position_ids", "cache_position", "visual_pos_masks", "deepstack_visual_embeds"}


@dataclass(frozen=True)
class Encoded:
    """An image of N tokens. Qwen's families also number them by row and column, and add to some layers' outputs."""

    embeddings_N_H: Tensor
    leads_3_N: Tensor | None  # of each token's rotary position over its place in the image
    additions_L_N_H: Tensor | None

    @property
    def shift(self) -> int:
        """Of the rotary position of all that follows it."""
        if self.leads_3_N is None:
            return 0
        return int((self.leads_3_N + torch.arange(count := len(self.embeddings_N_H))).max()) + 1 - count

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if each is not None)


class Seen(NamedTuple):
    """Beside a pass's tokens: the images among them, and what earlier images do to each one's position."""

    images: Sequence[ImageChunk]
    shifts_B_T: NDArray[np.int64]


class _Reached(Exception):
    pass


class VisionEncoder:
    def __init__(self, whole: Any, language: Any, reader: ImageReader, dtype: torch.dtype, on: torch.device) -> None:
        self._whole, self._language, self._reader, self._dtype, self._device = whole, language, reader, dtype, on
        self._kept, self._kept_bytes = OrderedDict[str, Encoded](), 0
        self._lock, self._encoder = threading.Lock(), 0
        if reader.sees:
            language.register_forward_pre_hook(self._stop, with_kwargs=True, prepend=True)

    def has(self, image: ImageChunk) -> bool:
        return image.digest in self._kept

    def encoded(self, image: ImageChunk) -> Encoded:
        with self._lock:
            if not self.has(image):
                self._kept[image.digest] = self._encode(image)
                self._kept_bytes += self._kept[image.digest].size
            self._kept.move_to_end(image.digest)
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._kept_bytes -= self._kept.popitem(last=False)[1].size
            return self._kept[image.digest]

    def shifts(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """For each token, and for one more that would follow."""
        steps = np.zeros(len(tokens) + 1, np.int64)
        ends = {image.first_token + image.length - 1: self.encoded(image).shift for image in images_in(tokens)}
        steps[1:] = [ends.get(token, 0) if isinstance(token, ImageToken) else 0 for token in tokens] if ends else 0
        return steps.cumsum()

    def of(self, tokens: Sequence[int]) -> Seen | None:
        """For a pass of one whole sequence."""
        return Seen(images, self.shifts(tokens)[None, :-1]) if (images := images_in(tokens)) else None

    def inputs(self, tokens_B_T: Tensor, seen: Seen, positions_B_T: Tensor | None) -> dict[str, Any]:
        """The language model's, in place of its tokens and their positions."""
        embeddings_B_T_H = self._language.get_input_embeddings()(tokens_B_T.clamp(min=0))
        leads_3_B_T = torch.tensor(seen.shifts_B_T, device=self._device).repeat(3, 1, 1)
        additions_L_B_T_H = None
        for image in seen.images:
            own, place_B_T = self.encoded(image), tokens_B_T - image.first_token
            here_B_T = (place_B_T >= 0) & (place_B_T < image.length)
            place_N = place_B_T[here_B_T].cpu()
            embeddings_B_T_H[here_B_T] = own.embeddings_N_H[place_N].to(self._device)
            if own.leads_3_N is not None:
                leads_3_B_T[:, here_B_T] += own.leads_3_N[:, place_N].to(self._device)
            if own.additions_L_N_H is not None:
                if additions_L_B_T_H is None:
                    additions_L_B_T_H = embeddings_B_T_H.new_zeros(len(own.additions_L_N_H), *embeddings_B_T_H.shape)
                additions_L_B_T_H[:, here_B_T] = own.additions_L_N_H[:, place_N].to(self._device)
        inputs = {"inputs_embeds": embeddings_B_T_H, "position_ids": positions_B_T}
        if leads_3_B_T.any():
            plain_B_T = (
                torch.arange(tokens_B_T.shape[1], device=self._device) if positions_B_T is None else positions_B_T
            )
            inputs["position_ids"] = plain_B_T + leads_3_B_T
        if additions_L_B_T_H is not None:
            inputs["visual_pos_masks"] = is_image_B_T = tokens_B_T < 0
            inputs["deepstack_visual_embeds"] = list(additions_L_B_T_H[:, is_image_B_T])
        return inputs

    def _encode(self, image: ImageChunk) -> Encoded:
        inputs = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in self._reader.inputs(self._reader.measured(image)).items()
        }
        self._encoder = threading.get_ident()
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._whole(**inputs, use_cache=False)
        except _Reached as reached:
            return _as_encoded(reached.args[0])
        except (RuntimeError, ValueError, IndexError) as error:
            if self._reader.arguments and not isinstance(error, torch.OutOfMemoryError):
                raise UserError(
                    f"the vision tower fails on an image ({first_line(error)}). Check image_args."
                ) from None
            raise
        finally:
            self._encoder = 0
        raise ProblemError("this model's images cannot be trained on: it goes round its language model.")

    def _stop(self, language: Any, arguments: Any, named: dict[str, Any]) -> None:
        if self._encoder == threading.get_ident():
            raise _Reached({name: v for name, v in named.items() if isinstance(v, Tensor | dict | list | tuple)})


def _as_encoded(handed: dict[str, Any]) -> Encoded:
    if strays := (handed.keys() - _UNDERSTOOD) or {"inputs_embeds"} - handed.keys():
        raise ProblemError(
            f"this model's images cannot be trained on: they reach its language model through {min(strays)}. See "
            "docs/images.md for the families that can."
        )
    embeddings_N_H, leads_3_N, additions_L_N_H = handed["inputs_embeds"][0], None, None
    if "position_ids" in handed and handed["position_ids"].ndim == 3:
        leads_3_N = handed["position_ids"][-3:, 0].cpu() - torch.arange(len(embeddings_N_H))
    if additions := handed.get("deepstack_visual_embeds"):
        additions_L_N_H = embeddings_N_H.new_zeros(len(additions), *embeddings_N_H.shape)
        additions_L_N_H[:, handed["visual_pos_masks"][0]] = torch.stack(list(additions)).to(embeddings_N_H)
        additions_L_N_H = additions_L_N_H.cpu()
    return Encoded(embeddings_N_H.cpu(), leads_3_N, additions_L_N_H)
