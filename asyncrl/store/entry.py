"""A problem as the ledger stores it. Its group is MessagePack, compressed by zstd with a checksum."""

from collections import Counter
from dataclasses import dataclass

import msgpack
import zstandard

from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import UserError
from asyncrl.types import Fate, Problem, Setback


@dataclass(frozen=True)
class Entry:
    """An entry that has been trimmed has no row, worker or group, and only the end of its reason."""

    number: int
    problem: Problem
    setbacks: Counter[Setback]
    rewards: list[float]
    images: dict[str, bytes]
    """By hash, which is all that its row and its stored group have of them."""
    step: int | None
    fate: Fate | None
    reason: str | None
    worker: str | None
    stored: bytes | None

    @property
    def group(self) -> Group | None:
        """Decompresses the group each time that it is read."""
        if not self.stored:
            return None
        try:
            group = from_store(self.stored).with_images(self.images)
        except (zstandard.ZstdError, ValueError):
            raise self._damaged() from None
        if any(picture.chunk.digest != picture.digest for picture in group.images):
            raise self._damaged()
        return group

    def _damaged(self) -> UserError:
        return UserError(
            f"The stored group of {self.problem.id} is damaged. Restore ledger.sqlite, or see `asyncrl rollback`."
        )


def to_store(group: Group) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    return compressor.compress(msgpack.packb(group.model_dump()))


def from_store(data: bytes) -> Group:
    """Reads a stored group without validating it.

    The group was validated before it was stored, and zstd checks that its bytes are the same.
    """
    fields = msgpack.unpackb(zstandard.decompress(data))
    return Group.from_stored(fields)
