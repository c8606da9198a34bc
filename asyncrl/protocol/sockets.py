"""The two ends of the link: always encrypted and authenticated, and never blocking on a slow peer."""

import asyncio
import errno
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils.monitor import parse_monitor_message

from asyncrl.protocol import codec, messages
from asyncrl.protocol.connections import Connections
from asyncrl.protocol.group import Record
from asyncrl.protocol.keys import Authenticator, WorkerKey
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

Handshake = Literal["succeeded", "refused", "failed"]

_WAITING_MESSAGES = 2  # from each worker
_WAITING_CHUNKS = 4  # for each worker
_BULKY_BYTES = 1 << 16
_REMEMBERED_CALLERS = 10_000


@dataclass
class _Caller:
    key: str
    host: str = ""
    chunks: deque[zmq.MessageTracker] = field(default_factory=lambda: deque(maxlen=_WAITING_CHUNKS))
    bulky: zmq.MessageTracker | None = None  # the last other message that was large


class LearnerSocket:
    """A key that is revoked gets nothing more, also on a connection that is open. Its worker seems to say goodbye."""

    def __init__(self, router: zmq.asyncio.Socket, doorkeeper: Authenticator, connections: Connections) -> None:
        self._router, self._doorkeeper, self.connections = router, doorkeeper, connections
        self._callers: dict[str, _Caller] = {}  # the longest silent first
        self._refreshed = 0.0
        self._is_skipping = False  # the frames of a message that has too many
        self.address = router.getsockopt_string(zmq.LAST_ENDPOINT)
        self.rejected = 0

    def send(self, worker: str, message: Record) -> None:
        """Dropped if the worker is gone or far behind."""
        if not (self._admits(worker) or isinstance(message, messages.Dismissed)):
            return
        frame: bytes | zmq.Frame = codec.encode(message)
        if isinstance(message, messages.Chunk):
            chunks = self._callers[worker].chunks
            if len(chunks) == chunks.maxlen and not chunks[0].done:
                return
            frame = zmq.Frame(frame, track=True, copy=False)
            chunks.append(frame.tracker)
        elif len(frame) > _BULKY_BYTES:
            frame = zmq.Frame(frame, track=True, copy=False)
            self._callers[worker].bulky = frame.tracker
        self._router.send_multipart([worker.encode("latin-1"), frame], zmq.DONTWAIT)

    async def receive(self) -> tuple[str, Record]:
        while True:
            await asyncio.sleep(0)  # receiving does not yield while messages wait
            worker, frame = await self._next_frame()
            if not self._admits(worker):
                self.send(worker, messages.Dismissed(reason="its key has been revoked.", at_fault=True))
                return worker, messages.Goodbye(reason="its key has been revoked.")
            try:
                if frame.more:
                    raise codec.BadMessage("it has more than one frame")
                return worker, codec.decode(frame.bytes, messages.FROM_WORKER)
            except codec.BadMessage as error:
                self.reject(worker, str(error))
                if isinstance(error, codec.OtherProtocol):
                    self.send(worker, messages.Dismissed(reason=str(error), at_fault=True))

    def is_backed_up(self, worker: str) -> bool:
        """Whether a large message, such as a lease with images, has yet to leave for it."""
        return (bulky := self._callers[worker].bulky) is not None and not bulky.done

    def host_of(self, worker: str) -> str:
        """The address that its connection comes from."""
        return self._callers[worker].host.removeprefix("::ffff:")

    def reject(self, worker: str, reason: str) -> None:
        self.rejected += 1
        if self.rejected.bit_count() == 1:  # ever more rarely
            log.warning("Rejected a message from %r (%d so far): %.200s", worker, self.rejected, reason)

    async def _next_frame(self) -> tuple[str, zmq.Frame]:
        """A message's sender and first frame. Each frame is read alone, because there may be millions."""
        while self._is_skipping:
            self._is_skipping = (await self._router.recv(copy=False)).more
            await asyncio.sleep(0)
        await self._router.poll()  # so that a wait which is cancelled has taken no part of a message
        worker, frame = (await self._router.recv()).decode("latin-1"), await self._router.recv(copy=False)
        self._is_skipping = frame.more
        self.connections.note_read(int(frame.get(zmq.SRCFD)))
        caller = self._callers[worker] = self._callers.pop(worker, _Caller(""))
        caller.key, caller.host = str(frame.get("User-Id")), str(frame.get("Peer-Address"))
        if len(self._callers) > _REMEMBERED_CALLERS:
            del self._callers[next(iter(self._callers))]
        return worker, frame

    def _admits(self, worker: str) -> bool:
        if (now := time.monotonic()) - self._refreshed > messages.HEARTBEAT_SECONDS:
            self._doorkeeper.refresh()
            self._refreshed = now
        return worker in self._callers and self._doorkeeper.admits(self._callers[worker].key)


class WorkerSocket:
    def __init__(self, dealer: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket, name: str) -> None:
        self._dealer, self._monitor, self.name = dealer, monitor, name

    async def send(self, message: Record) -> None:
        """Dropped if the learner is gone or far behind."""
        with suppress(zmq.Again):
            await self._dealer.send(codec.encode(message), zmq.DONTWAIT)

    async def receive(self) -> Record:
        try:
            return codec.decode(await self._dealer.recv(), messages.FROM_LEARNER)
        except codec.BadMessage as error:
            raise UserError(f"Cannot understand the learner: {error}") from None

    async def handshakes(self) -> AsyncIterator[Handshake]:
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                yield "succeeded"
            else:
                yield "refused" if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH else "failed"


@contextmanager
def listen(address: str, key_file: Path) -> Iterator[LearnerSocket]:
    doorkeeper = Authenticator(key_file)
    with _socket(zmq.ROUTER, address) as router:
        gate = AsyncioAuthenticator(router.context)
        gate.configure_curve_callback(credentials_provider=doorkeeper)
        gate.start()
        connections = Connections(router, (_WAITING_MESSAGES + 2) * codec.MAX_MESSAGE_BYTES)
        watching = asyncio.create_task(connections.watch())
        try:
            router.curve_server, router.curve_secretkey = True, doorkeeper.key.secret.encode()
            router.router_handover = True  # a worker that reconnects takes over from its half-open connection
            router.rcvhwm, router.sndhwm, router.handshake_ivl = _WAITING_MESSAGES, codec.MAX_LENGTH, 10_000
            # Not ZeroMQ's own pings, as a worker has: libzmq 4.3 aborts if one falls due while its queue is full.
            router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 60, 10
            _bind(router, address)
            yield LearnerSocket(router, doorkeeper, connections)
        finally:
            watching.cancel()
            gate.stop()


@contextmanager
def connect(address: str, key: WorkerKey) -> Iterator[WorkerSocket]:
    name = f"{socket.gethostname().encode('ascii', 'replace').decode()[:64]}-{os.getpid()}-{secrets.token_hex(3)}"
    with _socket(zmq.DEALER, address) as dealer:
        dealer.routing_id = name.encode()
        dealer.curve_secretkey, dealer.curve_serverkey = key.secret.encode(), key.learner.encode()
        dealer.curve_publickey = zmq.curve_public(key.secret.encode())
        dealer.immediate = True  # nothing piles up for a learner that is away
        dealer.reconnect_ivl_max, dealer.connect_timeout = 1000, 5000
        # Pings find a connection that died without closing. The queue is longer than a learner ever makes it.
        dealer.heartbeat_ivl, dealer.heartbeat_timeout, dealer.rcvhwm = 5_000, 30_000, 100_000
        monitor = dealer.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        )
        try:
            dealer.connect(address)
        except zmq.ZMQError as error:
            raise UserError(
                f"Cannot connect to {address}: {os.strerror(error.errno or 0)}. Mend the address."
            ) from None
        try:
            yield WorkerSocket(dealer, monitor, name)
        finally:
            dealer.disable_monitor()


@contextmanager
def _socket(kind: int, address: str) -> Iterator[zmq.asyncio.Socket]:
    context = zmq.asyncio.Context()
    try:
        opened = context.socket(kind)
        opened.ipv6 = "[" in address
        opened.maxmsgsize = codec.MAX_MESSAGE_BYTES + 1024  # and the cipher's own bytes
        yield opened
    finally:
        context.destroy(linger=500)


def _bind(router: zmq.asyncio.Socket, address: str) -> None:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    try:
        # ZeroMQ binds to numbers and interfaces, not to host names.
        router.bind(f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port}")
    except zmq.ZMQError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"{address} is in use. Stop what holds it, or set learner.listen to another port."
            ) from None
        raise UserError(
            f"Cannot listen on {address}: {os.strerror(error.errno or 0)}. "
            "Set learner.listen to an IP address of this machine, or to tcp://0.0.0.0:PORT for all of them."
        ) from None
