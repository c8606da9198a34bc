"""Saves a child process's output in log files of bounded size."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from asyncrl.config.services import Keep

_TAIL_BYTES = 4000
_TAIL_LINES = 20


class Log:
    """A rotating log. The newer half of what is kept is in FILE, and the older half in FILE.1.

    The process writes to a pipe and not to the file, so a full disk loses lines but never fails a `print`.
    """

    def __init__(self, path: Path, keep: Keep) -> None:
        self.path = path
        self._max_file_bytes = None if keep.log_mb == "all" else keep.log_mb * 10**6 // 2
        self._tail = b""
        self._thread: threading.Thread | None = None

    @contextmanager
    def pipe(self) -> Iterator[IO[bytes]]:
        """Yields the write end of a pipe to give to a process. A thread copies what it writes into the log."""
        read_fd, write_fd = os.pipe()
        self._tail = b""
        self._thread = threading.Thread(target=self._copy, args=[read_fd], daemon=True)
        self._thread.start()
        with os.fdopen(write_fd, "wb") as write_end:
            yield write_end

    def drain(self) -> None:
        """Waits for an ended process's last output. The wait is short, since its children may hold the pipe open."""
        if self._thread:
            self._thread.join(timeout=1)

    def tail(self) -> str:
        """Returns the last lines that an ended process wrote."""
        self.drain()
        lines = self._tail.decode(errors="replace").splitlines()
        return "\n".join(lines[-_TAIL_LINES:])

    def _copy(self, read_fd: int) -> None:
        while data := os.read(read_fd, 1 << 16):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with suppress(OSError):
                self._append(data)
        os.close(read_fd)

    def _append(self, data: bytes) -> None:
        self.path.parent.mkdir(exist_ok=True)
        if self._max_file_bytes and self.path.exists() and self.path.stat().st_size + len(data) > self._max_file_bytes:
            self.path.replace(f"{self.path}.1")
        with self.path.open("ab") as file:
            file.write(data)
