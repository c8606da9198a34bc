"""The learner's socket. It is always encrypted and authenticated, and never blocks on a worker."""

import asyncio
import errno
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from asyncrl.protocol import codec, messages
from asyncrl.protocol.connections import Connections
from asyncrl.protocol.keys import Authenticator
from asyncrl.protocol.record import Record
from asyncrl.protocol.transport import open_socket
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

_SEND_FIRST_PART = zmq.DONTWAIT | zmq.SNDMORE
_MAX_QUEUED_MESSAGES = 2  # From each worker.
_MAX_QUEUED_CHUNKS = 4  # For each worker.
_LARGE_MESSAGE_BYTES = 1 << 16
_MAX_REMEMBERED_PEERS = 10_000
_TURN_SECONDS = 0.01


@dataclass
class _Peer:
    """What the learner's socket knows of one sender. A tracker tells whether its frame has left the send queue."""

    public_key: str = ""
    host: str = ""
    connection: tuple[int, int | None] = (-1, None)
    chunks: deque[zmq.MessageTracker] = field(default_factory=lambda: deque(maxlen=_MAX_QUEUED_CHUNKS))
    last_large_message: zmq.MessageTracker | None = None  # Other than a chunk.


class LearnerSocket:
    """Exchanges messages with workers, which it knows by name.

    A worker whose key is revoked gets nothing more, even on an open connection. Whatever it sends is received as a
    `Goodbye`.
    """

    def __init__(self, router: zmq.asyncio.Socket, authenticator: Authenticator, connections: Connections) -> None:
        self.address = router.getsockopt_string(zmq.LAST_ENDPOINT)
        self.host = self.address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
        self.connections = connections
        self.rejected = 0  # The number of messages that were rejected.
        # pyzmq's asyncio calls cost several times what a small message does, so this one is used without waiting.
        self._router: zmq.Socket[bytes] = zmq.Socket.shadow(router.underlying)
        self._signal = self._router.fileno()
        self._may_have_mail = asyncio.Event()
        self._authenticator = authenticator
        self._peers: dict[str, _Peer] = {}  # The one that has been silent for longest comes first.
        self._keys_refreshed_at = 0.0
        self._turn_ends_at = 0.0
        self._has_surplus_frames = False  # The last message had more than one frame, and the rest are still unread.

    def send(self, worker: str, message: Record) -> None:
        """Queues a message, or drops it if the worker is gone or far behind."""
        if not (self._admits(worker) or isinstance(message, messages.Dismissed)):
            return
        frame: bytes | zmq.Frame = codec.encode(message)
        if isinstance(message, messages.Chunk):
            chunks = self._peers[worker].chunks
            if len(chunks) == chunks.maxlen and not chunks[0].done:
                return
            frame = zmq.Frame(frame, track=True, copy=False)
            chunks.append(frame.tracker)
        elif len(frame) > _LARGE_MESSAGE_BYTES:
            frame = zmq.Frame(frame, track=True, copy=False)
            self._peers[worker].last_large_message = frame.tracker
        self._router.send(worker.encode("latin-1"), _SEND_FIRST_PART)
        self._router.send(frame, zmq.DONTWAIT)
        self._may_have_mail.set()  # Sending may use up the signal that `_receive_frame` waits for.

    async def receive(self) -> tuple[str, Record]:
        """Returns the next valid message and its sender's name. It counts and skips invalid ones."""
        while True:
            await self._yield_if_due()
            worker, frame = await self._next_frame()
            if not self._admits(worker):
                reason = "its key has been revoked."
                self.send(worker, messages.Dismissed(reason=reason, at_fault=True))
                return worker, messages.Goodbye(reason=reason)
            if frame.more:
                self.reject(worker, "it has more than one frame")
                continue
            try:
                return worker, codec.decode(frame.bytes, messages.FROM_WORKER)
            except codec.BadMessage as error:
                self.reject(worker, str(error))
                if isinstance(error, codec.OtherProtocol):
                    self.send(worker, messages.Dismissed(reason=str(error), at_fault=True))

    def is_backed_up(self, worker: str) -> bool:
        """Returns whether a large message for this worker, such as a lease with images, is still in the send queue."""
        tracker = self._peers[worker].last_large_message
        return tracker is not None and not tracker.done

    def is_connected(self, worker: str) -> bool:
        """Returns whether the connection on which the worker was last heard is still open."""
        return worker in self._peers and self.connections.is_open(self._peers[worker].connection)

    def is_operator(self, sender: str) -> bool:
        """Returns whether the sender's key may steer the run."""
        return self._authenticator.is_operator(self._peers[sender].public_key)

    def host_of(self, worker: str) -> str:
        """Returns the address that this worker's connection comes from."""
        return self._peers[worker].host.removeprefix("::ffff:")

    def reject(self, worker: str, reason: str) -> None:
        """Counts a rejected message. It logs the first, the second, the fourth, the eighth and so on."""
        self.rejected += 1
        if self.rejected.bit_count() == 1:
            log.warning("Rejected a message from %r (%d so far): %.200s", worker, self.rejected, reason)

    async def _yield_if_due(self) -> None:
        """Lets other tasks run, which receiving does not do while messages are waiting.

        Yielding after every message would make each of a fleet's heartbeats wait for a turn of all the other tasks.
        """
        if time.monotonic() >= self._turn_ends_at:
            await asyncio.sleep(0)
            self._turn_ends_at = time.monotonic() + _TURN_SECONDS

    async def _next_frame(self) -> tuple[str, zmq.Frame]:
        """Returns the next message's sender and first frame. Frames are read singly, because there may be millions."""
        while self._has_surplus_frames:
            surplus = await self._receive_frame()
            self._has_surplus_frames = surplus.more
            await asyncio.sleep(0)
        routing_id = await self._receive_frame()  # A wait that is cancelled here has consumed no part of a message.
        frame = self._router.recv(zmq.DONTWAIT, copy=False)
        self._has_surplus_frames = frame.more
        self.connections.mark_read(int(frame.get(zmq.SRCFD)), len(frame))
        worker = routing_id.bytes.decode("latin-1")
        self._remember_peer(worker, frame)
        return worker, frame

    async def _receive_frame(self) -> zmq.Frame:
        loop = asyncio.get_running_loop()
        while True:
            with suppress(zmq.Again):
                return self._router.recv(zmq.DONTWAIT, copy=False)
            self._may_have_mail.clear()
            loop.add_reader(self._signal, self._may_have_mail.set)
            try:
                await self._may_have_mail.wait()
            finally:
                loop.remove_reader(self._signal)

    def _remember_peer(self, worker: str, frame: zmq.Frame) -> None:
        peer = self._peers.pop(worker, None) or _Peer()
        peer.public_key = str(frame.get("User-Id"))
        peer.host = str(frame.get("Peer-Address"))
        descriptor = int(frame.get(zmq.SRCFD))
        if peer.connection[0] != descriptor or not self.connections.is_open(peer.connection):
            peer.connection = self.connections.identify(descriptor)
        self._peers[worker] = peer
        if len(self._peers) > _MAX_REMEMBERED_PEERS:
            longest_silent = next(iter(self._peers))
            del self._peers[longest_silent]

    def _admits(self, worker: str) -> bool:
        now = time.monotonic()
        if now - self._keys_refreshed_at > messages.HEARTBEAT_SECONDS:
            self._authenticator.refresh()
            self._keys_refreshed_at = now
        return worker in self._peers and self._authenticator.admits(self._peers[worker].public_key)


@contextmanager
def listen(address: str, key_file: Path) -> Iterator[LearnerSocket]:
    """Opens the learner's socket, which admits only the workers that `key_file` lists."""
    authenticator = Authenticator(key_file)
    with open_socket(zmq.ROUTER, address) as router:
        handshake_handler = AsyncioAuthenticator(router.context)
        handshake_handler.configure_curve_callback(credentials_provider=authenticator)
        handshake_handler.start()
        connections = Connections(router, max_unread_bytes=(_MAX_QUEUED_MESSAGES + 2) * codec.MAX_MESSAGE_BYTES)
        watch_task = asyncio.create_task(connections.watch())
        try:
            router.curve_server = True
            router.curve_secretkey = authenticator.key.secret.encode()
            router.router_handover = True  # A worker that reconnects takes over from its half-open connection.
            router.rcvhwm = _MAX_QUEUED_MESSAGES
            router.sndhwm = codec.MAX_LENGTH
            router.handshake_ivl = 10_000
            # A worker uses ZeroMQ's own pings, but libzmq 4.3 aborts if one falls due while the queue is full.
            router.tcp_keepalive = 1
            router.tcp_keepalive_idle = 60
            router.tcp_keepalive_intvl = 10
            _bind(router, address)
            yield LearnerSocket(router, authenticator, connections)
        finally:
            watch_task.cancel()
            handshake_handler.stop()


def _bind(router: zmq.asyncio.Socket, address: str) -> None:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if host == "localhost":  # ZeroMQ binds to IP addresses and interfaces, and not to host names.
        host = "127.0.0.1"
    try:
        router.bind(f"tcp://{host}:{port}")
    except zmq.ZMQError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"{address} is in use. Stop what holds it, or set learner.listen to another port."
            ) from None
        raise UserError(
            f"Cannot listen on {address}: {os.strerror(error.errno or 0)}. "
            "Set learner.listen to an IP address of this machine, or to tcp://0.0.0.0:PORT for all of them."
        ) from None
