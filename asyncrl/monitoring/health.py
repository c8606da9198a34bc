"""Detects a service whose event loop is blocked, or that makes no progress."""

import sys
import threading
import time
import traceback
from itertools import takewhile
from pathlib import Path

from asyncrl.runtime.errors import is_plumbing

_BLOCKED_SECONDS = 30.0


class Health:
    """Holds the state behind /healthz and /readyz.

    Create it on the event loop's thread. The HTTP server calls `fault` from another thread, so a blocked loop is
    reported too.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout  # The service is unhealthy after this many seconds without progress.
        self.not_ready: str | None = "it is starting."  # The reason why /readyz fails, or None.
        self._loop_thread_id = threading.get_ident()
        self._last_beat: float | None = None
        self._last_progress = time.monotonic()
        self._awaited = ""

    def beat(self, awaited: str | None) -> None:
        """Records that the event loop is running. The loop must call this often.

        `awaited` names what would count as progress now. It is None if no progress is due.
        """
        self._awaited = awaited or ""
        self._last_beat = time.monotonic()
        if awaited is None:
            self.progressed()

    def pause(self) -> None:
        """Suspends the checks until the next beat, so that the loop may block, as it does during an import."""
        self._last_beat = None

    def progressed(self) -> None:
        """Records progress, which restarts the timeout."""
        self._last_progress = time.monotonic()

    def fault(self) -> str | None:
        """Returns why the service is unhealthy, or None if it is healthy."""
        now = time.monotonic()
        last_beat = self._last_beat  # Read it only once: the loop's thread may reset it meanwhile.
        if last_beat is None:
            return None
        blocked_seconds = now - last_beat
        if blocked_seconds > min(_BLOCKED_SECONDS, self.timeout):
            return f"its event loop has been blocked for {blocked_seconds:.0f} s, at {self._blocking_line()}."
        stalled_seconds = now - self._last_progress
        if stalled_seconds > self.timeout:
            return f"it has been waiting {stalled_seconds:.0f} s for {self._awaited}."
        return None

    def _blocking_line(self) -> str:
        """Names the line that the loop's thread is running, and the line of the user's code that led to it.

        The user's line is the outermost one in the running task that is neither asyncrl's nor asyncio's.
        """
        current_frame = sys._current_frames().get(self._loop_thread_id)
        innermost_first = traceback.extract_stack(current_frame)[::-1]
        # asyncio runs each task from `_run_once`, so the frames outside that call are not the task's.
        task_frames = takewhile(lambda frame: frame.name != "_run_once", innermost_first)
        user_frames = [frame for frame in task_frames if not is_plumbing(Path(frame.filename))]

        running = _file_and_line(innermost_first[0])
        caller = _file_and_line(user_frames[-1]) if user_frames else running
        return running if caller == running else f"{running}, called from {caller}"


def _file_and_line(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name} line {frame.lineno}"
