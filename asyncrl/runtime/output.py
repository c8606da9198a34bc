"""Keeps a process going when its output cannot be written."""

import io
import sys
from typing import Any, TextIO


def tolerate_lost_output() -> None:
    """Makes `print` ignore a full disk or a closed pipe, in our code and in an environment's."""
    sys.stdout = _ignoring_write_errors(sys.stdout)
    sys.stderr = _ignoring_write_errors(sys.stderr)


def _ignoring_write_errors(stream: TextIO) -> TextIO:
    file = _LossyFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(file, stream.encoding, "replace", write_through=True)


class _LossyFile(io.FileIO):
    """A file that drops the data that it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)
