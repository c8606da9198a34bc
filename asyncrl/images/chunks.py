"""An image among tokens.

It stands for a run of `ImageToken`s: negative numbers that come from the hash of its bytes. So every tree and cache
that tells tokens apart tells images apart, and knows nothing of them.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from asyncrl.runtime.errors import ProblemError

IMAGE_TOKENS_BELOW = -(1 << 61)


class ImageToken(int):
    image: "ImageChunk"


@dataclass(frozen=True)
class ImageChunk:
    """An image file's bytes. It stands for all that the model's processor writes in an image's place."""

    data: bytes = field(repr=False)
    format: str = "png"  # the bytes decide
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
        tokens: list[int] = []
        for number in range(self.first_token, self.first_token + self.length):
            (token := ImageToken(number)).image = self
            tokens.append(token)
        return tokens


def image_of(token: int) -> ImageChunk | None:
    return token.image if isinstance(token, ImageToken) else None


def images_in(tokens: Iterable[int]) -> list[ImageChunk]:
    """Each once."""
    return list(dict.fromkeys(token.image for token in tokens if isinstance(token, ImageToken)))


def numbered(tokens: Sequence[int], numbers: dict[ImageChunk, int]) -> Sequence[int]:
    """As they travel: each token of image k is -(k + 1). Images that are new to `numbers` are added to it."""
    if min(tokens, default=0) >= 0:
        return tokens
    return [-1 - numbers.setdefault(t.image, len(numbers)) if isinstance(t, ImageToken) else t for t in tokens]


def restored(tokens: list[int], images: Sequence[ImageChunk]) -> list[int]:
    """From `numbered`. A sequence may end within an image, and never begins within one."""
    if not images:
        return tokens
    found: list[int] = []
    for token, run in groupby(tokens):
        count = len(list(run))
        own = images[-1 - token].as_tokens() if token < 0 else [token]
        found += (own * -(-count // len(own)))[:count]
    return found


def shown(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    runs = ((is_image, list(run)) for is_image, run in groupby(tokens, key=lambda token: token < 0))
    return "".join(f"[image: {len(run)} tokens]" if is_image else decode(run) for is_image, run in runs)
