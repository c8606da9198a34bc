"""Asks a learner on another machine, for `asyncrl status` and `asyncrl control`."""

import asyncio
from collections.abc import Callable

from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.record import Record
from asyncrl.protocol.worker_socket import WorkerSocket, connect
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of

_ANSWER_SECONDS = 10
_RESEND_SECONDS = 0.2


async def ask_learner(
    address: str, key: WorkerKey, question: Record, is_final: Callable[[Record], bool] = lambda answer: True
) -> Record:
    """Repeats the question until the learner gives a final answer, and returns that."""
    with connect(address, key) as socket:
        answer: Record = await first_of(
            _final_answer(socket, address, is_final), _keep_asking(socket, question), _raise_if_refused(socket, address)
        )
    return answer


async def _final_answer(socket: WorkerSocket, address: str, is_final: Callable[[Record], bool]) -> Record:
    while True:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await socket.receive()
        except TimeoutError:
            raise UserError(
                f"The learner at {address} gave no answer in {_ANSWER_SECONDS} s. It is not running there, or is "
                "blocked, or the key is from another run."
            ) from None
        if is_final(answer):
            return answer


async def _keep_asking(socket: WorkerSocket, question: Record) -> None:
    while True:
        await socket.send(question)
        await asyncio.sleep(_RESEND_SECONDS)


async def _raise_if_refused(socket: WorkerSocket, address: str) -> None:
    async for handshake in socket.handshakes():
        if handshake == "refused":
            raise UserError(f"The learner at {address} refused this key. Has it been revoked?")
