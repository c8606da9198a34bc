"""The two ends of the link: always encrypted and authenticated, and never blocking on a slow peer."""

import errno
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils.monitor import parse_monitor_message

from asyncrl.errors import UserError
from asyncrl.protocol import codec, messages
from asyncrl.protocol.group import Record
from asyncrl.protocol.keys import LearnerKey, WorkerKey

log = logging.getLogger(__name__)

Handshake = Literal["succeeded", "refused", "failed"]


class LearnerSocket:
    def __init__(self, router: zmq.asyncio.Socket) -> None:
        self._router = router
        self.address = router.getsockopt_string(zmq.LAST_ENDPOINT)
        self.rejected = 0

    def send(self, worker: str, message: Record) -> None:
        """Dropped if the worker is gone or far behind."""
        self._router.send_multipart([worker.encode("latin-1"), codec.encode(message)], zmq.DONTWAIT)

    async def receive(self) -> tuple[str, Record]:
        while True:
            identity, frame, *_ = await self._router.recv_multipart()
            worker = identity.decode("latin-1")
            try:
                return worker, codec.decode(frame, messages.FROM_WORKER)
            except codec.BadMessage as error:
                self.rejected += 1
                if isinstance(error, codec.OtherProtocol):
                    self.send(worker, messages.Dismissed(reason=str(error), at_fault=True))
                if self.rejected.bit_count() == 1:  # ever more rarely
                    log.warning("Rejected a message from %r (%d so far): %.200s", worker, self.rejected, error)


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
def listen(address: str, key: LearnerKey) -> Iterator[LearnerSocket]:
    with _socket(zmq.ROUTER, address) as router:
        gate = AsyncioAuthenticator(router.context)
        gate.configure_curve_callback(credentials_provider=_Admitted(key))
        gate.start()
        try:
            router.curve_server, router.curve_secretkey = True, key.secret.encode()
            router.router_handover = True  # a worker that reconnects takes over from its half-open connection
            _bind(router, address)
            yield LearnerSocket(router)
        finally:
            gate.stop()


@contextmanager
def connect(address: str, key: WorkerKey) -> Iterator[WorkerSocket]:
    name = f"{socket.gethostname().encode('ascii', 'replace').decode()[:64]}-{os.getpid()}-{secrets.token_hex(3)}"
    with _socket(zmq.DEALER, address) as dealer:
        dealer.routing_id = name.encode()
        dealer.curve_secretkey, dealer.curve_serverkey = key.secret.encode(), key.learner.encode()
        dealer.curve_publickey = zmq.curve_public(key.secret.encode())
        dealer.immediate = True  # nothing piles up for a learner that is away
        dealer.reconnect_ivl_max = 1000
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
        # ZeroMQ's own pings find a connection that died without closing.
        opened.heartbeat_ivl, opened.heartbeat_timeout = 5_000, 30_000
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


class _Admitted:
    def __init__(self, key: LearnerKey) -> None:
        self._workers = {worker.encode() for worker in key.workers}

    def callback(self, domain: str, public_key: bytes) -> bool:
        return public_key in self._workers
