"""A row between its file and its use: JSON in UTF-8, or the reason why the row could not be read."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Row

MAX_ROW_BYTES = 8 << 20
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MB. Shorten it."
_ERROR_PREFIX = b"\xff!"  # No UTF-8 text begins with this.


@dataclass(frozen=True)
class ResumePoint:
    """The start of a line in a growing JSON Lines file, from which reading can continue."""

    offset: int = 0
    line_number: int = 1


@dataclass(slots=True)
class RawRow:
    """One row, not yet parsed."""

    line_number: int
    data: bytes
    next_offset: int | None = None
    """Where the next line starts, if reading can resume there."""
    identity: bytes | None = None
    """What identifies the row in place of `data`, if `data` also depends on other rows."""

    @classmethod
    def from_value(cls, line_number: int, row: Any) -> Self:
        data = _ENCODER.encode(row).encode()
        if len(data) > MAX_ROW_BYTES:
            return cls.from_error(line_number, TOO_LARGE)
        return cls(line_number, data)

    @classmethod
    def from_error(cls, line_number: int, reason: str) -> Self:
        """Returns a row for which `parse_row` raises with this reason."""
        return cls(line_number, _ERROR_PREFIX + reason.encode(errors="replace"))


def parse_row(data: bytes) -> Row:
    """Parses the `data` of a `RawRow`, or raises `ProblemError`."""
    if data.startswith(_ERROR_PREFIX):
        raise ProblemError(data.removeprefix(_ERROR_PREFIX).decode(errors="replace"))
    try:
        # Python's writers spell an empty cell as NaN, which standard JSON cannot pass on.
        row = json.loads(data.decode(), parse_constant=lambda constant: None)
        json.dumps(row, ensure_ascii=False).encode()  # This raises for a lone surrogate.
    except UnicodeError:
        raise ProblemError("the line is not valid Unicode. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ProblemError(f"not valid JSON ({error.msg}, column {error.pos + 1}).") from None
    except (ValueError, RecursionError) as error:
        raise ProblemError(f"not readable as JSON ({error}).") from None
    if not isinstance(row, dict):
        raise ProblemError('not an object. Write it as {"prompt": "..."}.')
    return row


def _as_text(value: Any) -> str:
    """Returns text for a value that JSON has no type for. Binary data becomes a data URL."""
    if not isinstance(value, bytes):
        return str(value)
    if b"\0" not in value:
        with suppress(UnicodeError):
            return value.decode()
    return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"


_ENCODER = json.JSONEncoder(default=_as_text)
