"""Whether a service is getting anywhere. It is asked from another thread, so that a blocked loop cannot hide."""

import sys
import threading
import time
import traceback
from pathlib import Path

from asyncrl.runtime.errors import is_plumbing

_BLOCKED_SECONDS = 30.0


class Health:
    """Made on the event loop's thread."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.not_ready: str | None = "it is starting."
        self._thread = threading.get_ident()
        self._beat: float | None = None
        self._progress, self._awaited = time.monotonic(), ""

    def beat(self, awaited: str | None) -> None:
        """From the loop, often. `awaited` is what would be progress now, or None if none is due."""
        self._beat, self._awaited = time.monotonic(), awaited or ""
        if awaited is None:
            self.progressed()

    def rest(self) -> None:
        """Until the next beat the loop may stand still, as it does in an import."""
        self._beat = None

    def progressed(self) -> None:
        self._progress = time.monotonic()

    def fault(self) -> str | None:
        now, beat = time.monotonic(), self._beat
        if beat is None:
            return None
        if now - beat > min(_BLOCKED_SECONDS, self.timeout):
            return f"its event loop has been blocked for {now - beat:.0f} s, at {self._place()}."
        if now - self._progress > self.timeout:
            return f"it has been waiting {now - self._progress:.0f} s for {self._awaited}."
        return None

    def _place(self) -> str:
        """The innermost line, and the outermost of its task that is neither ours nor asyncio's."""
        frames = traceback.extract_stack(sys._current_frames().get(self._thread))[::-1]
        running = next((n for n, frame in enumerate(frames) if frame.name == "_run_once"), len(frames))
        theirs = [frame for frame in frames[:running] if not is_plumbing(Path(frame.filename))]
        places = (f"{Path(frame.filename).name} line {frame.lineno}" for frame in [frames[0], *theirs[-1:]])
        return ", called from ".join(dict.fromkeys(places))
