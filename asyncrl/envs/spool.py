"""A private copy of rows, so that editing a file cannot change or tear those of a running process."""

import json
import os
import tempfile
from array import array
from typing import Any

from asyncrl.envs.readers import MAX_ROW_BYTES, Line
from asyncrl.errors import ProblemError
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
        if len(line.text) <= MAX_ROW_BYTES:  # or else it is kept as empty, which no row is
            self._unwritten += line.text
        self._starts.append(self._starts[-1] + len(line.text) * (len(line.text) <= MAX_ROW_BYTES))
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
        if start == end:
            raise ProblemError(f"the row is larger than {MAX_ROW_BYTES >> 20} MB. Shorten it.")
        return parse_row(os.pread(self._file.fileno(), end - start, start))


def parse_row(line: bytes) -> Row:
    try:
        row = json.loads(line.decode(), parse_constant=_absent)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeError:
        raise ProblemError("the line is not valid Unicode. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ProblemError(f"not valid JSON ({error.msg}, column {error.pos + 1}).") from None
    except (ValueError, RecursionError) as error:
        raise ProblemError(f"not readable as JSON ({error}).") from None
    if not isinstance(row, dict):
        raise ProblemError('not an object. Write it as {"prompt": "..."}.')
    return row


def _absent(constant: str) -> Any:
    """NaN is how Python's writers spell an empty cell, and JSON has no way to pass it on."""
    return None
