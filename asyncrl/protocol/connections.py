"""The TCP connections beneath the learner's socket.

ZeroMQ limits the size of a frame, but gathers a message of any number of frames before it shows the first. So the
kernel is asked how much each peer has sent, and one that is too far ahead of what was read from it is cut off.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.05
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info


class Connections:
    """Made before the socket is bound."""

    def __init__(self, router: zmq.asyncio.Socket, unread_bytes: int) -> None:
        self._router, self._limit = router, unread_bytes
        router.monitor("inproc://connections", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._events = router.context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # a full queue would hold up ZeroMQ's own thread
        self._events.connect("inproc://connections")
        self._read: dict[int, int] = {}  # by descriptor: the bytes that had come when a message was last read
        self.ended = 0

    def note_read(self, descriptor: int) -> None:
        if descriptor in self._read:
            with self._borrow(descriptor) as connection:
                self._read[descriptor] = _received(connection) if connection else 0

    async def watch(self) -> None:
        while True:
            while await self._events.poll(0):
                event = parse_monitor_message(await self._events.recv_multipart())
                if event["event"] == zmq.EVENT_ACCEPTED:
                    self._read[event["value"]] = 0
                elif self._read.pop(event["value"], None) is not None:
                    self.ended += 1
            for descriptor, read in self._read.items():
                with self._borrow(descriptor) as connection, suppress(OSError):
                    if connection and _received(connection) - read > self._limit:
                        log.warning("Cut off %s, whose message has no end.", connection.getpeername()[0])
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        connection.shutdown(socket.SHUT_RDWR)
            await asyncio.sleep(_LOOK_SECONDS)

    @contextmanager
    def _borrow(self, descriptor: int) -> Iterator[socket.socket | None]:
        """None if ZeroMQ has closed it, and the number may now be something else's."""
        borrowed, is_ours = None, False
        with suppress(OSError, IndexError):
            borrowed = socket.socket(fileno=descriptor)
            is_ours = self._router.getsockopt_string(zmq.LAST_ENDPOINT).endswith(f":{borrowed.getsockname()[1]}")
        try:
            yield borrowed if is_ours else None
        finally:
            if borrowed:
                borrowed.detach()


def _received(connection: socket.socket) -> int:
    with suppress(OSError, struct.error):
        info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        return int(_BYTES_RECEIVED.unpack(info)[0])
    return 0
