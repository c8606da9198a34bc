"""The worker's connection to the learner: whether it has joined, and what to tell the operator when it cannot."""

import logging
import time

from asyncrl.protocol.messages import RELEASE, Heartbeat, Hello, Paused, Rejoin, Welcome
from asyncrl.protocol.record import Record
from asyncrl.protocol.worker_socket import WorkerSocket
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

_FIRST_WARNING_SECONDS = 5
_NOT_READY_SECONDS = 10
_FAILED_HANDSHAKE_SECONDS = 15


class Link:
    """Sends and receives the worker's messages, and gives up once the learner has been silent for `patience` s."""

    def __init__(self, socket: WorkerSocket, address: str, patience: float) -> None:
        self.patience = patience
        self._socket = socket
        self._address = address
        self._has_joined = False
        self._has_ever_received = False
        self._is_paused = False
        self._last_received_at = time.monotonic()
        self._warn_after: float = _FIRST_WARNING_SECONDS
        self._handshake_failing_since: float | None = None

    @property
    def not_ready(self) -> str | None:
        """Why no work can arrive, or None if it can."""
        if self._is_paused:
            return "the learner has paused."
        if self._silent_seconds > _NOT_READY_SECONDS or not self._has_joined:
            return f"it has no word from the learner at {self._address}."
        return None

    @property
    def _silent_seconds(self) -> float:
        return time.monotonic() - self._last_received_at

    async def send(self, message: Record) -> None:
        await self._socket.send(message)

    async def receive(self) -> Record:
        message = await self._socket.receive()
        self._last_received_at = time.monotonic()
        self._has_ever_received = True
        self._warn_after = _FIRST_WARNING_SECONDS
        if isinstance(message, Welcome):
            self._has_joined = True
        elif isinstance(message, Rejoin):
            self._has_joined = False
        elif isinstance(message, Paused) and not self._is_paused:
            log.warning("The learner has paused, because %s. What is finished is kept for it.", message.reason)
        self._is_paused = isinstance(message, Paused)
        return message

    async def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Sends the heartbeat, or `Hello` until this worker is welcomed. Warns if the learner is silent."""
        await self.send(heartbeat if self._has_joined else Hello(release=RELEASE))
        silent_seconds = self._silent_seconds
        if silent_seconds > self.patience:
            raise UserError(f"{self._diagnosis()} Gave up after rollout.patience = {self.patience:g} s.")
        if silent_seconds > self._warn_after:
            log.warning("%s Still trying.", self._diagnosis())
            self._warn_after *= 4

    async def watch_handshakes(self) -> None:
        """Says hello on every new connection. Raises if the key is refused, or if no handshake ever succeeds."""
        async for handshake in self._socket.handshakes():
            if handshake == "refused":
                raise UserError(f"The learner at {self._address} refused this key. Has it been revoked?")
            if handshake == "succeeded":
                self._handshake_failing_since = None
                await self.send(Hello(release=RELEASE))
                continue
            now = time.monotonic()
            if self._handshake_failing_since is None:
                self._handshake_failing_since = now
            if not self._has_ever_received and now - self._handshake_failing_since > _FAILED_HANDSHAKE_SECONDS:
                raise UserError(self._diagnosis())

    def _diagnosis(self) -> str:
        if self._handshake_failing_since is not None:
            return (
                f"The handshake with {self._address} fails: the key is from another run, or that is not a learner. "
                "Use the worker.key of its run."
            )
        return f"The learner at {self._address} is unreachable. Is it running, and listening on that address?"
