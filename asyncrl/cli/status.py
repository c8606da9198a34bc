"""Gets a run's status for `asyncrl status`, from its folder or from its learner over the network."""

import asyncio
from pathlib import Path

from asyncrl.monitoring.status import Status
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.messages import StatusQuery, StatusReport
from asyncrl.protocol.sockets import WorkerSocket, connect
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.store.folder import RunFolder
from asyncrl.store.status import read_status

_ANSWER_SECONDS = 10
_RESEND_SECONDS = 0.2


def of_folder(run: Path) -> Status:
    """Reads the status from a run's folder, whether or not its learner is running."""
    folder = RunFolder.existing(run)
    return read_status(folder, folder.is_claimed())


async def of_learner(address: str, key: WorkerKey) -> Status:
    """Asks a running learner for its status."""
    with connect(address, key) as socket:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await first_of(socket.receive(), _keep_asking(socket), _raise_if_refused(socket, address))
        except TimeoutError:
            raise UserError(
                f"The learner at {address} gave no answer in {_ANSWER_SECONDS} s. It is not running there, or is "
                "blocked, or the key is from another run."
            ) from None
    if isinstance(answer, StatusReport):
        return Status.model_validate_json(answer.status)
    reason = getattr(answer, "reason", "it is too old")
    raise UserError(f"The learner at {address} gives no status, because {reason}")


async def _keep_asking(socket: WorkerSocket) -> None:
    while True:
        await socket.send(StatusQuery())
        await asyncio.sleep(_RESEND_SECONDS)


async def _raise_if_refused(socket: WorkerSocket, address: str) -> None:
    async for handshake in socket.handshakes():
        if handshake == "refused":
            raise UserError(f"The learner at {address} refused this key. Has it been revoked?")
