"""The worker's standing with the learner: joining, joining again, and telling the operator when it cannot."""

import logging
import time

from asyncrl.protocol.group import Record
from asyncrl.protocol.messages import Hello, Paused, Rejoin, Welcome
from asyncrl.protocol.sockets import WorkerSocket
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

_FIRST_WARNING_SECONDS = 5
_FAILED_HANDSHAKE_SECONDS = 15


class Link:
    def __init__(self, socket: WorkerSocket, address: str, patience: float) -> None:
        self._socket, self._address = socket, address
        self.patience = patience
        self.joined = False
        self._ever_heard = self._is_paused = False
        self._heard = time.monotonic()
        self._warn_after: float = _FIRST_WARNING_SECONDS
        self._failing_since: float | None = None

    @property
    def fault(self) -> str | None:
        """Why it gets no work."""
        if self._is_paused:
            return "the learner has paused."
        if time.monotonic() - self._heard > 2 * _FIRST_WARNING_SECONDS or not self.joined:
            return f"it has no word from the learner at {self._address}."
        return None

    async def send(self, message: Record) -> None:
        await self._socket.send(message)

    async def receive(self) -> Record:
        message = await self._socket.receive()
        self._heard, self._ever_heard, self._warn_after = time.monotonic(), True, _FIRST_WARNING_SECONDS
        if isinstance(message, Welcome | Rejoin):
            self.joined = isinstance(message, Welcome)
        if isinstance(message, Paused) and not self._is_paused:
            log.warning("The learner has paused, because %s. What is finished is kept for it.", message.reason)
        self._is_paused = isinstance(message, Paused)
        return message

    async def beat(self, heartbeat: Record) -> None:
        """Send the heartbeat, or a hello until that is answered."""
        await self.send(heartbeat if self.joined else Hello())
        silence = time.monotonic() - self._heard
        if silence > self.patience:
            raise UserError(f"{self._diagnosis()} Gave up after rollout.patience = {self.patience:g} s.")
        if silence > self._warn_after:
            log.warning("%s Still trying.", self._diagnosis())
            self._warn_after *= 4

    async def watch_handshakes(self) -> None:
        async for handshake in self._socket.handshakes():
            now = time.monotonic()
            if handshake == "refused":
                raise UserError(f"The learner at {self._address} refused this key. Has it been revoked?")
            self._failing_since = None if handshake == "succeeded" else self._failing_since or now
            if self._failing_since and not self._ever_heard and now - self._failing_since > _FAILED_HANDSHAKE_SECONDS:
                raise UserError(self._diagnosis())
            if handshake == "succeeded":
                await self.send(Hello())

    def _diagnosis(self) -> str:
        if self._failing_since:
            return (
                f"The handshake with {self._address} fails: the key is from another run, or that is not a learner. "
                "Use the worker.key of its run."
            )
        return f"The learner at {self._address} is unreachable. Is it running, and listening on that address?"
