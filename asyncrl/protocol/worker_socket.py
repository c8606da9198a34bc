"""A worker's socket. It is always encrypted and authenticated, and never blocks on the learner."""

import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from asyncrl.protocol import codec, messages
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.record import Record
from asyncrl.protocol.transport import open_socket
from asyncrl.runtime.errors import UserError

Handshake = Literal["succeeded", "refused", "failed"]

_HANDSHAKES: dict[int, Handshake] = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: "succeeded",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "failed",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "failed",
}
_RETRY_MILLISECONDS = 1000


class WorkerSocket:
    """Exchanges messages with the learner, and reconnects by itself. The learner knows it by its `name`."""

    def __init__(self, dealer: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket, name: str, address: str) -> None:
        self._address = address
        self.name = name
        self._dealer = dealer
        self._monitor = monitor

    async def send(self, message: Record) -> None:
        """Queues a message, or drops it if the learner is gone or far behind."""
        with suppress(zmq.Again):
            await self._dealer.send(codec.encode(message), zmq.DONTWAIT)

    async def receive(self) -> Record:
        frame = await self._dealer.recv()
        try:
            return codec.decode(frame, messages.FROM_LEARNER)
        except codec.BadMessage as error:
            raise UserError(f"Cannot understand the learner: {error}") from None

    async def handshakes(self) -> AsyncIterator[Handshake]:
        """Yields the outcome of each attempt to connect. "refused" means that the learner does not admit the key.

        ZeroMQ gives up for good on a peer that speaks another protocol, as a proxy with an error page does. So if it
        does not retry after a connection has ended, this connects anew.
        """
        has_ended = False
        while True:
            if has_ended and not await self._monitor.poll(_RETRY_MILLISECONDS):
                with suppress(zmq.ZMQError):
                    self._dealer.disconnect(self._address)
                self._dealer.connect(self._address)
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            has_ended = event == zmq.EVENT_DISCONNECTED
            if event in _HANDSHAKES:
                yield _HANDSHAKES[event]


@contextmanager
def connect(address: str, key: WorkerKey) -> Iterator[WorkerSocket]:
    """Opens a worker's socket. It returns at once, and connects in the background."""
    host = socket.gethostname().encode("ascii", "replace").decode()
    # Containers may share a host name and a process id, and of two workers with one name only one would be heard.
    name = f"{host[:64]}-{os.getpid()}-{secrets.token_hex(6)}"
    with open_socket(zmq.DEALER, address) as dealer:
        dealer.routing_id = name.encode()
        dealer.curve_secretkey = key.secret.encode()
        dealer.curve_publickey = zmq.curve_public(key.secret.encode())
        dealer.curve_serverkey = key.learner.encode()
        dealer.immediate = True  # Nothing piles up for a learner that is away.
        dealer.reconnect_ivl_max = 1000
        dealer.connect_timeout = 5000
        # Pings find a connection that died without closing. They are safe, because no learner fills this queue.
        dealer.heartbeat_ivl = 5_000
        dealer.heartbeat_timeout = 30_000
        dealer.rcvhwm = 100_000
        monitor = dealer.get_monitor_socket(sum(_HANDSHAKES) | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        try:
            dealer.connect(address)
        except zmq.ZMQError as error:
            cause = os.strerror(error.errno or 0)
            raise UserError(f"Cannot connect to {address}: {cause}. Mend the address.") from None
        try:
            yield WorkerSocket(dealer, monitor, name, address)
        finally:
            dealer.disable_monitor()
