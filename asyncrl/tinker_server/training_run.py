"""One training client on the server: its adapter, and the queue that runs its requests in order."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias, TypeVar

from asyncrl.client.adapter_trainer import AdapterTrainer
from asyncrl.config.tinker import Tinker
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.errors import Busy
from asyncrl.tinker_server.request_order import RequestOrder
from asyncrl.tinker_server.results import Reply

T = TypeVar("T")

Work: TypeAlias = Callable[["TrainingRun"], Awaitable[Reply]]


class _Request(NamedTuple):
    work: Work
    result: asyncio.Future[Reply]


class TrainingRun:
    """Runs one request at a time. Its first request, number 0, must set `adapter`."""

    adapter: AdapterTrainer

    def __init__(self, run_id: str, session_id: str, model_name: str, limits: Tinker) -> None:
        self.id = run_id
        self.session_id = session_id
        self.model_name = model_name
        """The name by which the client knows the model."""
        self.has_unsaved_steps = False
        self.last_active = time.monotonic()
        self.order = RequestOrder[_Request](int(limits.max_queue_mb * 1e6))
        self._reorder_seconds = limits.reorder_timeout
        self._thread = ThreadPoolExecutor(1, "training-run")
        self._has_news = asyncio.Event()
        self._is_working = False
        self._stop_reason: str | None = None
        self._worker = asyncio.create_task(self._run_requests())

    @property
    def has_adapter(self) -> bool:
        return hasattr(self, "adapter")

    @property
    def is_busy(self) -> bool:
        return self._is_working or len(self.order) > 0

    def submit(self, seq_id: int, size: int, work: Work) -> asyncio.Future[Reply]:
        """Queues a request that is new, and returns its result."""
        if not self.order.has_room_for(seq_id, size):
            raise Busy("This client's queue is full. Wait for its results, or raise tinker.max_queue_mb.")
        request = _Request(work, asyncio.Future[Reply]())
        self.order.add(seq_id, size, request)
        self._has_news.set()
        return request.result

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(function))

    async def stop(self, reason: str) -> None:
        """Waits for the request in progress, and fails those that are waiting with `reason`."""
        self._stop_reason = reason
        self._has_news.set()
        await asyncio.shield(self._worker)
        while len(self.order):
            self.order.skip_missing()
            request = self.order.pop()
            assert request is not None
            request.result.set_exception(UserError(reason))

    async def free(self) -> None:
        """Frees the adapter and the thread of a run that has stopped."""
        with self._thread:
            if self.has_adapter:
                await self.in_thread(self.adapter.free)

    async def _run_requests(self) -> None:
        while self._stop_reason is None:
            if request := self.order.pop():
                await self._run(request)
            else:
                await self._wait_for_next()

    async def _run(self, request: _Request) -> None:
        self._is_working = True
        try:
            is_creation = self.order.next_seq_id == 1
            if not (is_creation or self.has_adapter):
                raise UserError("This training client could not be created.")
            request.result.set_result(await request.work(self))
        except Exception as error:
            request.result.set_exception(error)
        self._is_working = False
        self.last_active = time.monotonic()

    async def _wait_for_next(self) -> None:
        """Waits for any request. If later ones are here and the next stays away, its step is left out."""
        self._has_news.clear()
        try:
            async with asyncio.timeout(self._reorder_seconds if len(self.order) else None):
                await self._has_news.wait()
        except TimeoutError:
            missing = self.order.next_seq_id
            self.order.skip_missing()
            if self.has_adapter and self.order.next_seq_id != missing:
                self.adapter.spoil_step(f"request {missing} of this client never reached the server.")
