"""Encodes a message as one frame, which is the MessagePack array [protocol version, type name, fields]."""

from collections.abc import Sequence, Sized
from typing import Any, TypeVar

import msgpack
from pydantic import ValidationError

from asyncrl.protocol.record import Record
from asyncrl.runtime.errors import first_line

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
# One byte of a frame can stand for a list that takes 64 bytes of memory, so the number of items is limited too.
MAX_LENGTH = 4096  # In one list or map.
MAX_ITEMS = 500_000  # In a whole message.

R = TypeVar("R", bound=Record)


class BadMessage(Exception):
    """A message is malformed, exceeds a limit, or is not one that the receiver expects."""


class OtherProtocol(BadMessage):
    """The sender speaks another version of the protocol."""


def encode(message: Record) -> bytes:
    """Returns the message's frame. Raises `BadMessage` if it exceeds a limit, and does not validate its fields."""
    envelope = [PROTOCOL_VERSION, type(message).__name__, message.model_dump()]
    frame: bytes = msgpack.packb(envelope, unicode_errors="replace")
    if len(frame) > MAX_MESSAGE_BYTES:
        raise BadMessage(f"it takes {len(frame) >> 20} MB, and a message may take {MAX_MESSAGE_BYTES >> 20}")
    _unpack_within_limits(frame)  # This counts the items exactly as the receiver will.
    return frame


def decode(frame: bytes, expected: Sequence[type[R]]) -> R:
    """Returns the validated message in a frame, which must be of one of the `expected` types."""
    match _unpack_within_limits(frame):
        case [int(version), *_] if version != PROTOCOL_VERSION:
            raise OtherProtocol(
                f"the two sides speak protocols {version} and {PROTOCOL_VERSION}. Install the same asyncrl on both."
            )
        case [int(), str(name), dict(fields)]:
            for message_type in expected:
                if message_type.__name__ == name:
                    return _validate(message_type, fields)
    raise BadMessage("not a message that this side takes")


def _validate(message_type: type[R], fields: dict[str, Any]) -> R:
    try:
        return message_type.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        parts = [str(part) for part in first_error["loc"]]
        path = [part for part in parts if "[" not in part]  # The other parts are the names of validators.
        location = ".".join([message_type.__name__, *path])
        raise BadMessage(f"{location}: {first_error['msg']}") from None


def _unpack_within_limits(frame: bytes) -> Any:
    items = 0

    def count(container: Sized) -> Sized:
        nonlocal items
        items += len(container)
        if items > MAX_ITEMS:
            raise BadMessage(f"it has more than {MAX_ITEMS} items")
        return container

    try:
        return msgpack.unpackb(
            frame, list_hook=count, object_hook=count, max_array_len=MAX_LENGTH, max_map_len=MAX_LENGTH, max_ext_len=0
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise BadMessage(f"not MessagePack within the limits ({first_line(error)})") from None
