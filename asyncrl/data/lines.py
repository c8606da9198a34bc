"""A row on its way from a file: JSON in UTF-8, or the reason why it cannot be."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Row

MAX_ROW_BYTES = 8 << 20
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MB. Shorten it."
_FAULT = b"\xff!"  # with which no UTF-8 begins


def _as_text(value: Any) -> str:
    """Bytes that are no text become a data URL."""
    if not isinstance(value, bytes):
        return str(value)
    with suppress(UnicodeError):
        if b"\0" not in value:
            return value.decode()
    return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"


_encode = json.JSONEncoder(default=_as_text).encode


@dataclass(frozen=True)
class Mark:
    """A place in a file of JSON Lines from which it can be read on."""

    offset: int = 0
    number: int = 1


@dataclass(slots=True)
class Line:
    number: int
    text: bytes
    following: int | None = None  # the offset of the next, if the file can be read on from there
    identity: bytes | None = None  # if `text` depends on other rows too

    @classmethod
    def of(cls, number: int, row: Any) -> Self:
        text = _encode(row).encode()
        return cls(number, text) if len(text) <= MAX_ROW_BYTES else cls.faulty(number, TOO_LARGE)

    @classmethod
    def faulty(cls, number: int, reason: str) -> Self:
        return cls(number, _FAULT + reason.encode(errors="replace"))


def parse_row(line: bytes) -> Row:
    if line.startswith(_FAULT):
        raise ProblemError(line.removeprefix(_FAULT).decode(errors="replace"))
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
