"""Sends each result to the learner, again and again until the learner acknowledges that it is on disk."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat

from asyncrl.images.rows import embedded_images
from asyncrl.protocol.codec import BadMessage
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import Clock, Failure, Result
from asyncrl.rollout.leases import HeldLease, HeldLeases
from asyncrl.rollout.link import Link

_RESEND_SECONDS = (5, 10, 20, 40)  # The waits grow, because on a slow link the last copy may still be on its way.
_FLUSH_SECONDS = 4


class ResultSender:
    """Delivers the results of the held leases. The learner ignores a result that it already has."""

    def __init__(self, link: Link, leases: HeldLeases, get_clock: Callable[[], Clock]) -> None:
        self._link = link
        self._leases = leases
        self._get_clock = get_clock

    async def deliver(self, held: HeldLease, outcome: Group | Failure) -> None:
        """Returns once the outcome is acknowledged. A group that is too large for a message is sent as a failure."""
        lease = held.lease
        if isinstance(outcome, Group) and outcome.images:
            outcome = outcome.without_images(
                embedded_images(lease.row)
            )  # The learner has the images of the lease's row.
        waits = chain(_RESEND_SECONDS, repeat(_RESEND_SECONDS[-1]))
        while not held.acknowledged.is_set():
            # The ordinary constructor would validate the group, which is the learner's job.
            result = Result.model_construct(
                lease=lease.id, attempt=lease.attempt, outcome=outcome, clock=self._get_clock()
            )
            try:
                await self._link.send(result)
            except BadMessage as error:
                outcome = Failure(reason=f"the group cannot be sent: {error}. Lower group_size.", retry=False)
                continue
            held.result = result
            with suppress(TimeoutError):
                async with asyncio.timeout(next(waits)):
                    await held.acknowledged.wait()

    async def resend_all(self) -> None:
        """Sends every unacknowledged result at once, without waiting for its next turn."""
        for held in self._leases.finished:
            assert held.result
            await self._link.send(held.result)

    async def flush(self) -> None:
        """Gives the unacknowledged results a last chance, for a few seconds, before the worker leaves."""
        finished = self._leases.finished
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.resend_all()
                for held in finished:
                    await held.acknowledged.wait()
