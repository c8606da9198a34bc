"""Rows of a JSON Lines or Parquet file, read on demand: only where each line starts is held in memory."""

import io
import json
import shutil
import tempfile
from array import array
from pathlib import Path
from typing import IO, Any

from asyncrl.errors import ProblemError, UserError, first_line
from asyncrl.files import text_encoding
from asyncrl.types import Row

MAX_ROW_BYTES = 8 << 20
_OTHER_FORMATS = {".csv", ".tsv", ".gz", ".xlsx", ".zip"}
_ADVICE = "Save it as JSON Lines: one {...} object on each line."


class DataFile:
    """It reads from a private copy, so that editing the file cannot change or tear the rows of a running process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if path.suffix.lower() in _OTHER_FORMATS:
            raise UserError(f"{path} is a {path.suffix} file. {_ADVICE}")
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as this object lives)
        self._is_parquet = path.suffix.lower() == ".parquet"
        try:
            with path.open("rb") as source:
                (_copy_parquet if self._is_parquet else _copy_text)(source, self._file)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}. Mend the path.") from None
        except UnicodeError:
            raise UserError(
                f"{path} is not in the encoding that its byte order mark names. Save it as UTF-8."
            ) from None
        self._starts, self._lines = array("q"), array("q")
        self._file.seek(0)
        start = 0
        for number, line in enumerate(self._file, 1):
            if not line.isspace():
                self._starts.append(start)
                self._lines.append(number)
            start += len(line)
        if not self._starts:
            raise UserError(f"{path} has no rows. Put a problem on each line.")
        if (first := self._line(0).strip()) == b"{" or first.startswith(b"["):
            raise UserError(f"{path} is not JSON Lines: its first line is not a whole object. {_ADVICE}")

    def __len__(self) -> int:
        return len(self._starts)

    def where(self, index: int) -> str:
        return f"{self._path.name} {'row' if self._is_parquet else 'line'} {self._lines[index]}"

    def row(self, index: int) -> Row:
        line = self._line(index)
        if len(line) > MAX_ROW_BYTES:
            raise ProblemError(f"the row is larger than {MAX_ROW_BYTES >> 20} MB. Shorten it.")
        try:
            # Files joined end to end keep their byte order marks.
            row = json.loads(line.decode("utf-8-sig"), parse_constant=_absent)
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

    def _line(self, index: int) -> bytes:
        self._file.seek(self._starts[index])
        return self._file.readline(MAX_ROW_BYTES + 1)


def _copy_text(source: io.BufferedReader, copy: IO[bytes]) -> None:
    """Bytes that are not UTF-8 pass through, to fail their own row and no other."""
    text = io.TextIOWrapper(copy, "utf-8", "surrogateescape")
    shutil.copyfileobj(io.TextIOWrapper(source, text_encoding(source.peek(4)), "surrogateescape"), text)
    text.detach()


def _copy_parquet(source: io.BufferedReader, copy: IO[bytes]) -> None:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(1024):
            copy.writelines(json.dumps(row, default=str).encode() + b"\n" for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source.name} is not a whole Parquet file: {first_line(error)}") from None


def _absent(constant: str) -> Any:
    """NaN is how Python's writers spell an empty cell, and JSON has no way to pass it on."""
    return None
