"""A problem as the ledger has it. Its group is MessagePack, under zstd with a checksum."""

from collections import Counter
from dataclasses import dataclass

import msgpack
import zstandard

from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import UserError
from asyncrl.types import Fate, Problem, Setback


@dataclass(frozen=True)
class Entry:
    """Once it is trimmed it has no row, worker or group, and only the end of its reason."""

    number: int
    problem: Problem
    setbacks: Counter[Setback]
    rewards: list[float]
    images: dict[str, bytes]  # by hash, which is all that its row and its stored group have of them
    step: int | None
    fate: Fate | None
    reason: str | None
    worker: str | None
    stored: bytes | None

    @property
    def group(self) -> Group | None:
        try:
            group = from_store(self.stored).with_images(self.images) if self.stored else None
            if group and any(each.chunk.digest != each.digest for each in group.images):
                raise ValueError("an image is damaged")
            return group
        except (zstandard.ZstdError, ValueError):
            raise UserError(
                f"The stored group of {self.problem.id} is damaged. Restore the ledger, or see `asyncrl rollback`."
            ) from None


def to_store(group: Group) -> bytes:
    return zstandard.ZstdCompressor(1, write_checksum=True).compress(msgpack.packb(group.model_dump()))


def from_store(data: bytes) -> Group:
    return Group.model_validate(msgpack.unpackb(zstandard.decompress(data)))
