"""A message as one frame: the MessagePack array [protocol version, type name, fields]."""

from collections.abc import Sequence
from typing import TypeVar

import msgpack
from pydantic import ValidationError

from asyncrl.protocol.group import Record

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20

R = TypeVar("R", bound=Record)


class BadMessage(Exception):
    pass


class OtherProtocol(BadMessage):
    pass


def encode(message: Record) -> bytes:
    envelope = [PROTOCOL_VERSION, type(message).__name__, message.model_dump()]
    frame: bytes = msgpack.packb(envelope, unicode_errors="replace")
    if len(frame) > MAX_MESSAGE_BYTES:
        raise BadMessage(f"it takes {len(frame) >> 20} MB, and a message may take {MAX_MESSAGE_BYTES >> 20}")
    return frame


def decode(frame: bytes, expected: Sequence[type[R]]) -> R:
    try:
        envelope = msgpack.unpackb(frame)
    except (ValueError, msgpack.UnpackException) as error:
        raise BadMessage(f"not MessagePack: {error}") from None
    match envelope:
        case [int(version), *_] if version != PROTOCOL_VERSION:
            raise OtherProtocol(
                f"the two sides speak protocols {version} and {PROTOCOL_VERSION}. Install the same asyncrl on both."
            )
        case [int(), str(name), dict(fields)] if kinds := [kind for kind in expected if kind.__name__ == name]:
            try:
                return kinds[0].model_validate(fields)
            except ValidationError as error:
                fault = error.errors()[0]
                raise BadMessage(f"{name}.{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    raise BadMessage("not a message that this side takes")
