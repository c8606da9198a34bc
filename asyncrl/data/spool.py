"""A private copy of rows, so that editing a file cannot change or tear those of a running process."""

import os
import tempfile
from array import array

from asyncrl.data.lines import Line, parse_row
from asyncrl.types import Row

_BUFFER_BYTES = 1 << 20


class Spool:
    """Only where each row starts is held in memory. One thread may add rows while another reads flushed ones."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (open for as long as this object lives)
        self._starts, self._numbers = array("q", [0]), array("q")
        self._unwritten = bytearray()

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, line: Line) -> int:
        """Gives its position."""
        self._unwritten += line.text
        self._starts.append(self._starts[-1] + len(line.text))
        self._numbers.append(line.number)
        if len(self._unwritten) > _BUFFER_BYTES:
            self.flush()
        return len(self) - 1

    @property
    def is_flushed(self) -> bool:
        return not self._unwritten

    def flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._file.fileno(), self._unwritten)]

    def number(self, position: int) -> int:
        return self._numbers[position]

    def row(self, position: int) -> Row:
        start, end = self._starts[position : position + 2]
        return parse_row(os.pread(self._file.fileno(), end - start, start))
