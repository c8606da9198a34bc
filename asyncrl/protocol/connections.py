"""Limits how much unread data each TCP connection beneath the learner's socket may send.

ZeroMQ limits the size of a frame, but it buffers a message of any number of frames before it hands over the first. So
the kernel is asked how much each peer has sent, and a peer that is too far ahead of what has been read is cut off.
"""

import asyncio
import logging
import math
import socket
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.05
_CHECKS_AT_ONCE = 64
_RENEWAL_BYTES = 1 << 20  # Asking the kernel at every heartbeat would cost as much as answering it.
_FRAMING_BYTES = 256  # This is more than encryption and ZeroMQ's pings add to a message.
_EVENTS_ADDRESS = "inproc://connections"
_BYTES_RECEIVED = struct.Struct("128xQ")  # The field tcpi_bytes_received of Linux's tcp_info.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, switched on with a time of zero.


class Connections:
    """Tracks a router's connections by file descriptor. Create it before the router is bound, so that it sees all."""

    def __init__(self, router: zmq.asyncio.Socket, max_unread_bytes: int) -> None:
        self.ended = 0  # The number of connections that have closed.
        self._router = router
        self._max_unread_bytes = max_unread_bytes
        self._received_at_last_read: dict[int, int] = {}  # Bytes, by descriptor.
        self._read_since_renewal = Counter[int]()
        self._numbers: dict[int, int] = {}  # By descriptor. Unlike that, a number is never used again.
        self._next_numbers = count()
        router.monitor(_EVENTS_ADDRESS, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._events: zmq.Socket[bytes] = router.context.socket(zmq.PAIR, socket_class=zmq.Socket)
        self._events.rcvhwm = 0  # A full queue would hold up ZeroMQ's own thread.
        self._events.connect(_EVENTS_ADDRESS)

    def mark_read(self, descriptor: int, size: int) -> None:
        """Records that a message from this connection has been read. Each megabyte of those renews its allowance."""
        if descriptor not in self._received_at_last_read:
            return
        self._read_since_renewal[descriptor] += size + _FRAMING_BYTES
        if self._read_since_renewal[descriptor] >= _RENEWAL_BYTES:
            del self._read_since_renewal[descriptor]
            with self._borrow(descriptor) as connection:
                self._received_at_last_read[descriptor] = _bytes_received(connection) if connection else 0

    def identify(self, descriptor: int) -> tuple[int, int | None]:
        """Returns what `is_open` knows the descriptor's present connection by."""
        self._read_events()  # The descriptor may have passed to a new connection since the last check.
        return descriptor, self._numbers.get(descriptor)

    def is_open(self, identity: tuple[int, int | None]) -> bool:
        """Returns whether a connection is not known to have closed."""
        descriptor, number = identity
        return number is not None and number == self._numbers.get(descriptor)

    async def watch(self) -> None:
        """Enforces the limit until cancelled. Where there are many connections, they are checked in turns."""
        due: list[int] = []
        while True:
            self._read_events()
            due = due or list(self._received_at_last_read)
            for descriptor in [due.pop() for _ in range(min(len(due), _CHECKS_AT_ONCE))]:
                received_at_last_read = self._received_at_last_read.get(descriptor, math.inf)
                with self._borrow(descriptor) as connection, suppress(OSError):
                    if connection and _bytes_received(connection) - received_at_last_read > self._max_unread_bytes:
                        _cut_off(connection)
            await asyncio.sleep(_CHECK_SECONDS)

    def _read_events(self) -> None:
        while int(self._events.get(zmq.EVENTS)) & zmq.POLLIN:
            event = parse_monitor_message(self._events.recv_multipart())
            descriptor = event["value"]
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._received_at_last_read[descriptor] = 0
                self._numbers[descriptor] = next(self._next_numbers)
            elif descriptor in self._received_at_last_read:
                del self._received_at_last_read[descriptor]
                del self._numbers[descriptor]
                self.ended += 1

    @contextmanager
    def _borrow(self, descriptor: int) -> Iterator[socket.socket | None]:
        """Yields ZeroMQ's connection as a socket, or None if it is closed: its number may have been reused since."""
        borrowed = None
        is_on_our_port = False
        with suppress(OSError, IndexError):
            borrowed = socket.socket(fileno=descriptor)
            port = borrowed.getsockname()[1]
            is_on_our_port = self._router.getsockopt_string(zmq.LAST_ENDPOINT).endswith(f":{port}")
        try:
            yield borrowed if is_on_our_port else None
        finally:
            if borrowed:
                borrowed.detach()  # Only the descriptor's owner may close it.


def _bytes_received(connection: socket.socket) -> int:
    try:
        info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        (received,) = _BYTES_RECEIVED.unpack(info)
    except (OSError, struct.error):
        return 0
    return int(received)


def _cut_off(connection: socket.socket) -> None:
    log.warning("Cut off %s, whose message has no end.", connection.getpeername()[0])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    connection.shutdown(socket.SHUT_RDWR)
