"""Opens a ZeroMQ socket with the settings that both ends share."""

from collections.abc import Iterator
from contextlib import contextmanager

import zmq
import zmq.asyncio

from asyncrl.protocol import codec


@contextmanager
def open_socket(socket_type: int, address: str) -> Iterator[zmq.asyncio.Socket]:
    context = zmq.asyncio.Context()
    try:
        opened = context.socket(socket_type)
        opened.ipv6 = "[" in address
        opened.maxmsgsize = codec.MAX_MESSAGE_BYTES + 1024  # Encryption adds a few bytes.
        yield opened
    finally:
        context.destroy(linger=500)
