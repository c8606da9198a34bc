"""An episode's tokens so far, which the next turn extends without copying or reading them again.

A turn's prompt is the previous one plus a few tokens. So the prompts of an episode are all prefixes of one buffer, to
which tokens are only ever appended. What a turn needs to know of the earlier tokens is carried along as they are added.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from asyncrl.images.chunks import ImageChunk, ImageToken, images_in

_MAX_ID = (1 << 63) - 1
_APPEND_LOCK = threading.Lock()  # Two threads may continue the same prompt.


class _Buffer:
    """Tokens as a list, in which an image's tokens refer to their image, and again as an array."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.ids = np.zeros(0, np.int64)  # It has room for more than the list holds.

    def append(self, tokens: Sequence[int], ids: NDArray[np.int64]) -> None:
        start = len(self.tokens)
        end = start + len(tokens)
        if end > len(self.ids):
            grown = np.empty(start + end, np.int64)
            grown[:start] = self.ids[:start]
            self.ids = grown
        self.ids[start:end] = ids
        self.tokens += tokens


@dataclass(frozen=True, eq=False)
class TokenHistory(Sequence[int]):
    """An immutable sequence of tokens. A slice of it is a list."""

    _buffer: _Buffer = field(default_factory=_Buffer, repr=False)
    _length: int = 0
    images: tuple[ImageChunk, ...] = ()
    """The distinct images, in the order of their first appearance."""
    lowest_id: int = 0
    """The lowest of 0 and the tokens that do not belong to an image."""
    highest_id: int = 0
    """The highest of 0 and the tokens."""

    @staticmethod
    def of(tokens: Sequence[int]) -> "TokenHistory":
        return tokens if isinstance(tokens, TokenHistory) else TokenHistory().extended(tokens)

    def extended(self, tokens: Sequence[int]) -> "TokenHistory":
        """Returns these tokens followed by more. Only a second extension of the same history has to copy it."""
        try:
            ids = np.fromiter(tokens, np.int64, len(tokens))
        except OverflowError:  # Such a token is outside every vocabulary, and still is when it is clipped.
            ids = np.array([max(-_MAX_ID, min(token, _MAX_ID)) for token in tokens], np.int64)
        with _APPEND_LOCK:
            buffer = self._buffer
            if len(buffer.tokens) > self._length:
                buffer = _Buffer()
                buffer.append(self[:], self.ids)
            buffer.append(tokens, ids)

        images = self.images
        lowest_id = self.lowest_id
        if negative := [tokens[index] for index in np.flatnonzero(ids < 0).tolist()]:
            images += tuple(image for image in images_in(negative) if image not in images)
            lowest_id = min([lowest_id, *(token for token in negative if not isinstance(token, ImageToken))])
        highest_id = int(ids.max(initial=self.highest_id))
        return TokenHistory(buffer, self._length + len(tokens), images, lowest_id, highest_id)

    @property
    def ids(self) -> NDArray[np.int64]:
        """The tokens as a read-only array, which is not a copy."""
        ids = self._buffer.ids[: self._length]
        ids.flags.writeable = False
        return ids

    def was_extended_from(self, earlier: "TokenHistory") -> bool:
        """Returns whether this is known to begin with `earlier` without comparing any tokens."""
        return self._buffer is earlier._buffer and self._length >= earlier._length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return islice(self._buffer.tokens, self._length)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        positions = range(self._length)[index]
        if isinstance(positions, int):
            return self._buffer.tokens[positions]
        if positions.step == 1:
            return self._buffer.tokens[positions.start : positions.stop]
        return [self._buffer.tokens[position] for position in positions]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.ids, dtype, copy=copy)


@images_in.register
def _images_in_history(tokens: TokenHistory) -> list[ImageChunk]:
    return list(tokens.images)
