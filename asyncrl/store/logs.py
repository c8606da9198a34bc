"""A process's output, in files of bounded size."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from asyncrl.config.services import Keep


class Log:
    """Half of what is kept is in the file, and the half before it in FILE.1.

    The process writes to a pipe, so a full disk loses lines, and fails none of its `print`s.
    """

    def __init__(self, path: Path, keep: Keep) -> None:
        self.path = path
        self._limit = None if keep.log_mb == "all" else keep.log_mb * 10**6 // 2
        self._tail = b""
        self._copying: threading.Thread | None = None

    @contextmanager
    def pipe(self) -> Iterator[IO[bytes]]:
        """To hand to a process."""
        ours, theirs = os.pipe()
        self._tail, self._copying = b"", threading.Thread(target=self._copy, args=[ours], daemon=True)
        self._copying.start()
        with os.fdopen(theirs, "wb") as end:
            yield end

    def drain(self) -> None:
        """Once the process has ended. Something that it started may hold the pipe open for ever."""
        if self._copying:
            self._copying.join(1)

    def tail(self) -> str:
        self.drain()
        return "\n".join(self._tail.decode(errors="replace").splitlines()[-20:])

    def _copy(self, pipe: int) -> None:
        while data := os.read(pipe, 1 << 16):
            self._tail = (self._tail + data)[-4000:]
            with suppress(OSError):
                self.path.parent.mkdir(exist_ok=True)
                if self._limit and self.path.exists() and self.path.stat().st_size + len(data) > self._limit:
                    self.path.replace(f"{self.path}.1")
                with self.path.open("ab") as file:
                    file.write(data)
        os.close(pipe)
