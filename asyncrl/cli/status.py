"""`asyncrl status`: of a run's folder, or of a learner that is asked over the network."""

import asyncio
from pathlib import Path

from asyncrl.monitoring.status import Status
from asyncrl.protocol import messages as m
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.sockets import WorkerSocket, connect
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.store.folder import RunFolder
from asyncrl.store.status import read_status

_ANSWER_SECONDS = 10


def of_folder(run: Path) -> Status:
    folder = RunFolder.existing(run)
    return read_status(folder, folder.is_claimed())


async def of_learner(address: str, key: WorkerKey) -> Status:
    with connect(address, key) as socket:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await first_of(socket.receive(), _keep_asking(socket), _until_refused(socket, address))
        except TimeoutError:
            raise UserError(
                f"The learner at {address} gave no answer in {_ANSWER_SECONDS} s. It is not running there, or is "
                "blocked, or the key is from another run."
            ) from None
    if isinstance(answer, m.StatusReport):
        return Status.model_validate_json(answer.status)
    raise UserError(f"The learner at {address} gives no status, because {getattr(answer, 'reason', 'it is too old')}")


async def _keep_asking(socket: WorkerSocket) -> None:
    while True:
        await socket.send(m.StatusQuery())
        await asyncio.sleep(0.2)


async def _until_refused(socket: WorkerSocket, address: str) -> None:
    async for handshake in socket.handshakes():
        if handshake == "refused":
            raise UserError(f"The learner at {address} refused this key. Has it been revoked?")
