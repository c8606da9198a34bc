"""What is alive on the server: the sessions, their training runs and their samplers. It frees what has gone idle."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from asyncrl.config.tinker import Tinker
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.checkpoints import STATE, CheckpointRecord, CheckpointStore, TinkerPath, expiry
from asyncrl.tinker_server.errors import NotFound
from asyncrl.tinker_server.results import Reply
from asyncrl.tinker_server.samplers import Samplers, Weights
from asyncrl.tinker_server.training_run import TrainingRun

log = logging.getLogger(__name__)

_AUTOSAVE_SECONDS = 7 * 86400
_MISSED_HEARTBEATS_SECONDS = 25
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class SamplingRequest:
    """A request to sample that has not ended."""

    task: asyncio.Task[Reply]
    weights: Weights
    sequences: int
    size: int


@dataclass
class Session:
    """One `ServiceClient`."""

    last_seen: float = field(default_factory=time.monotonic)
    sampling: dict[str, SamplingRequest] = field(default_factory=dict)


class Sessions:
    """Use it on the event loop."""

    def __init__(self, limits: Tinker, store: CheckpointStore) -> None:
        self.by_id: dict[str, Session] = {}
        self.runs: dict[str, TrainingRun] = {}
        self.samplers = Samplers(limits)
        self._limits = limits
        self._store = store
        self._freeing: dict[str, asyncio.Task[None]] = {}

    def touch(self, session_id: str) -> Session:
        """Notes a sign of life. An unknown session is opened, so that a `ServiceClient` outlasts a restart."""
        if session_id not in self.by_id and len(self.by_id) >= self._limits.max_sessions:
            raise UserError(f"The server has {len(self.by_id)} sessions. Close some, or raise tinker.max_sessions.")
        session = self.by_id.setdefault(session_id, Session())
        session.last_seen = time.monotonic()
        return session

    def add_run(self, run_id: str, session_id: str, model_name: str) -> TrainingRun:
        self.touch(session_id)
        if self._is_full:  # A program that ends without closing its session only falls silent.
            self._end_silent_sessions(_MISSED_HEARTBEATS_SECONDS)
        if self._is_full:
            raise UserError(
                f"The server has {self._limits.max_adapters} training clients, which is tinker.max_adapters. Close a "
                f"ServiceClient, or raise that. One whose program has ended gives way after "
                f"{_MISSED_HEARTBEATS_SECONDS} s."
            )
        self.runs[run_id] = TrainingRun(run_id, session_id, model_name, self._limits)
        return self.runs[run_id]

    async def run(self, run_id: str) -> TrainingRun:
        """Returns a live run, or raises an error that says how to resume it."""
        if run_id not in self.runs:
            raise NotFound(await self.how_to_resume(run_id))
        run = self.runs[run_id]
        self.touch(run.session_id)
        return run

    async def how_to_resume(self, run_id: str) -> str:
        if freeing := self._freeing.get(run_id):
            await asyncio.shield(freeing)
        newest = await asyncio.to_thread(self._store.newest, run_id, STATE)
        cause = "This training client is gone: the server has restarted, or has freed it because it was idle."
        if newest is None:
            return f"{cause} It has no saved state, so create a new one."
        return f'{cause} Resume with create_training_client_from_state_with_optimizer("{newest}").'

    async def finish(self, session_id: str) -> None:
        """Frees a session that its program has closed, once the requests that it has sent have run."""
        while any(run.is_busy for run in self._runs_of(session_id)):
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.gather(*self._end(session_id, "its ServiceClient was closed", autosave=False))

    def free_idle(self) -> None:
        now = time.monotonic()
        self._end_silent_sessions(self._limits.session_timeout)
        for run in list(self.runs.values()):
            if not run.is_busy and not run.has_adapter:
                self._free(run, "it could not be created", autosave=False)
            elif not run.is_busy and now - run.last_active > self._limits.idle_timeout:
                self._free(run, "it has been idle for tinker.idle_timeout", autosave=True)

    async def close(self) -> None:
        """Stops every run after its request in progress, and saves the steps that it has not saved."""
        for session_id in list(self.by_id):
            self._end(session_id, "the server is stopping", autosave=True)
        await asyncio.gather(*self._freeing.values())

    @property
    def _is_full(self) -> bool:
        return sum(run.has_adapter or run.is_busy for run in self.runs.values()) >= self._limits.max_adapters

    def _end_silent_sessions(self, seconds: float) -> None:
        now = time.monotonic()
        for session_id, session in list(self.by_id.items()):
            is_busy = any(run.is_busy for run in self._runs_of(session_id))
            if now - session.last_seen > seconds and not is_busy:
                self._end(session_id, f"its program has been silent for {seconds:g} s", autosave=True)

    def _runs_of(self, session_id: str) -> list[TrainingRun]:
        return [run for run in self.runs.values() if run.session_id == session_id]

    def _end(self, session_id: str, reason: str, autosave: bool) -> list[asyncio.Future[None]]:
        session = self.by_id.pop(session_id, Session())
        for request in session.sampling.values():
            request.task.cancel()
        self.samplers.remove_session(session_id)
        return [asyncio.shield(self._free(run, reason, autosave)) for run in self._runs_of(session_id)]

    def _free(self, run: TrainingRun, reason: str, autosave: bool) -> asyncio.Task[None]:
        async def stop_save_and_free() -> None:
            await run.stop(f"The request did not run, because {reason}. Resume from the run's last saved state.")
            if autosave and run.has_unsaved_steps:
                await _logging_failure(run, "saved", run.in_thread(lambda: self._autosave(run)))
            await _logging_failure(run, "freed", run.free())
            log.info("%s is freed: %s.", run.id, reason)
            del self._freeing[run.id]

        del self.runs[run.id]
        self._freeing[run.id] = asyncio.create_task(stop_save_and_free())
        return self._freeing[run.id]

    def _autosave(self, run: TrainingRun) -> None:
        path = TinkerPath(run.id, STATE, time.strftime("autosave-%Y%m%d-%H%M%S"))
        files = run.adapter.checkpoint_files(with_optimizer=True)
        self._store.write(path, files, CheckpointRecord(expires_at=expiry(_AUTOSAVE_SECONDS)), overwrite=False)
        log.info("Steps that a client has not saved are kept for a week as %s", path)


async def _logging_failure(run: TrainingRun, action: str, work: Awaitable[None]) -> None:
    try:
        await work
    except Exception as error:
        log.warning("%s could not be %s: %s", run.id, action, error)
