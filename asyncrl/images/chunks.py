"""Represents an image within a sequence of tokens.

An image takes up a run of `ImageToken`s, which are negative numbers derived from the hash of its bytes. Any prefix tree
or cache that tells tokens apart therefore tells images apart too, without knowing about images.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from itertools import cycle, groupby, islice

from asyncrl.runtime.errors import ProblemError

IMAGE_TOKENS_BELOW = -(1 << 61)
"""Every image token is less than this."""


class ImageToken(int):
    """One of an image's tokens: a negative number that also refers to its image."""

    image: "ImageChunk"


@dataclass(frozen=True)
class ImageChunk:
    """An image file's bytes. It stands for all the tokens that the model's processor writes in the image's place."""

    data: bytes = field(repr=False)
    format: str = "png"  # This is only a label: the image is decoded by what its bytes are.
    expected_tokens: int | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def length(self) -> int:
        if self.expected_tokens is None:
            raise ProblemError("an image's length depends on the model. Put it in a message, and render that.")
        return self.expected_tokens

    @property
    def first_token(self) -> int:
        return 2 * IMAGE_TOKENS_BELOW - int(self.digest[:15], 16)

    def as_tokens(self) -> list[int]:
        """Returns the image's tokens, which count up from `first_token`."""
        tokens: list[int] = []
        for number in range(self.first_token, self.first_token + self.length):
            token = ImageToken(number)
            token.image = self
            tokens.append(token)
        return tokens


def image_of(token: int) -> ImageChunk | None:
    """Returns the image that a token belongs to, or None for a text token."""
    return token.image if isinstance(token, ImageToken) else None


@singledispatch  # A `TokenHistory` knows its images, and is not scanned.
def images_in(tokens: Iterable[int]) -> list[ImageChunk]:
    """Returns the distinct images among the tokens, in the order of their first appearance."""
    return list(dict.fromkeys(token.image for token in tokens if isinstance(token, ImageToken)))


def with_image_indices(tokens: Sequence[int], indices: dict[ImageChunk, int]) -> Sequence[int]:
    """Returns the tokens as they are sent and stored, where every token of the image with index k is -(k + 1).

    An image that is not yet in `indices` is added to it, with the next index.
    """
    if min(tokens, default=0) >= 0:
        return tokens
    encoded = []
    for token in tokens:
        if isinstance(token, ImageToken):
            index = indices.setdefault(token.image, len(indices))
            encoded.append(-1 - index)
        else:
            encoded.append(token)
    return encoded


def restored(tokens: list[int], images: Sequence[ImageChunk]) -> list[int]:
    """Turns the image indices in stored tokens back into image tokens.

    A sequence may end within an image, but it never begins within one. An image may follow itself.
    """
    if not images:
        return tokens
    decoded: list[int] = []
    for token, run in groupby(tokens):
        if token < 0:
            image_tokens = images[-1 - token].as_tokens()
            decoded += islice(cycle(image_tokens), len(list(run)))
        else:
            decoded += run
    return decoded


def shown(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    """Returns the tokens as text for a person to read, with a short note in place of each run of image tokens."""
    if min(tokens, default=-1) >= 0:
        return decode(list(tokens))
    pieces = []
    for is_image, group in groupby(tokens, key=lambda token: token < 0):
        run = list(group)
        pieces.append(f"[image: {len(run)} tokens]" if is_image else decode(run))
    return "".join(pieces)
