"""A message as one frame: the MessagePack array [protocol version, type name, fields]."""

from collections.abc import Sequence, Sized
from typing import Any, TypeVar

import msgpack
from pydantic import ValidationError

from asyncrl.protocol.group import Record
from asyncrl.runtime.errors import first_line

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
# One byte can stand for a list that takes 64 in memory. So items are limited too: in each list or map, and in all.
MAX_LENGTH = 4096
MAX_ITEMS = 500_000

R = TypeVar("R", bound=Record)


class BadMessage(Exception):
    pass


class OtherProtocol(BadMessage):
    pass


def encode(message: Record) -> bytes:
    """Refuses what the other side would."""
    envelope = [PROTOCOL_VERSION, type(message).__name__, message.model_dump()]
    frame: bytes = msgpack.packb(envelope, unicode_errors="replace")
    if len(frame) > MAX_MESSAGE_BYTES:
        raise BadMessage(f"it takes {len(frame) >> 20} MB, and a message may take {MAX_MESSAGE_BYTES >> 20}")
    _unpack(frame)
    return frame


def decode(frame: bytes, expected: Sequence[type[R]]) -> R:
    match _unpack(frame):
        case [int(version), *_] if version != PROTOCOL_VERSION:
            raise OtherProtocol(
                f"the two sides speak protocols {version} and {PROTOCOL_VERSION}. Install the same asyncrl on both."
            )
        case [int(), str(name), dict(fields)] if kinds := [kind for kind in expected if kind.__name__ == name]:
            try:
                return kinds[0].model_validate(fields)
            except ValidationError as error:
                fault = error.errors()[0]
                place = [name, *(str(part) for part in fault["loc"] if "[" not in str(part))]  # no validators' names
                raise BadMessage(f"{'.'.join(place)}: {fault['msg']}") from None
    raise BadMessage("not a message that this side takes")


def _unpack(frame: bytes) -> Any:
    items = 0

    def count(container: Sized) -> Sized:
        nonlocal items
        if (items := items + len(container)) > MAX_ITEMS:
            raise BadMessage(f"it has more than {MAX_ITEMS} items")
        return container

    try:
        return msgpack.unpackb(
            frame, list_hook=count, object_hook=count, max_array_len=MAX_LENGTH, max_map_len=MAX_LENGTH, max_ext_len=0
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise BadMessage(f"not MessagePack within the limits ({first_line(error)})") from None
