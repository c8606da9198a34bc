"""A data file, whatever its format, as lines of JSON in UTF-8."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from asyncrl.errors import UserError, first_line
from asyncrl.files import text_encoding

MAX_ROW_BYTES = 8 << 20
_FORMATS = {".jsonl", ".ndjson", ".json", ".parquet"}
_OTHER_FORMATS = {".csv", ".tsv", ".gz", ".xlsx", ".zip"}
_ADVICE = "Save it as JSON Lines: one {...} object on each line."


@dataclass(frozen=True)
class Mark:
    """A place in a UTF-8 file from which it can be read on."""

    offset: int = 0
    number: int = 1


_START = Mark()


@dataclass(slots=True)
class Line:
    """One that is too long is cut, but stays too long. One that has not `ended` may still be growing."""

    number: int
    text: bytes
    ended: bool = True
    following: int | None = None  # the offset at which the next begins, where that is of use


def data_files(folder: Path) -> list[Path]:
    """Hidden files, those of other kinds (such as .tmp) and folders within are not data."""
    files = (each for each in folder.iterdir() if each.suffix.lower() in _FORMATS | _OTHER_FORMATS)
    return sorted(each for each in files if not each.name.startswith(".") and not each.is_dir())


def place_in(path: Path, number: int) -> str:
    return f"{path.name} {'row' if path.suffix.lower() == '.parquet' else 'line'} {number}"


def read_lines(path: Path, start: Mark = _START) -> Iterator[Line]:
    """Those that are not blank."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{path} is a {path.suffix} file. {_ADVICE}")
    try:
        with path.open("rb") as source:
            lines = _parquet_lines(source) if path.suffix.lower() == ".parquet" else _text_lines(source, start)
            if first := next(lines, None):
                if start == _START and ((first.ended and first.text == b"{") or first.text.startswith(b"[")):
                    raise UserError(f"{path} is not JSON Lines: its first line is not a whole object. {_ADVICE}")
                yield first
                yield from lines
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Mend the path.") from None
    except UnicodeError:
        raise UserError(f"{path} is not in the encoding that its byte order mark names. Save it as UTF-8.") from None


def _text_lines(source: io.BufferedReader, start: Mark) -> Iterator[Line]:
    """Bytes that are not UTF-8 pass through, to fail their own row and no other."""
    encoding = text_encoding(source.peek(4)).removesuffix("-sig")
    is_utf8, offset, number = encoding == "utf-8", start.offset, start.number
    if offset:
        source.seek(offset)
    text = io.TextIOWrapper(source, encoding, "surrogateescape", newline="")
    while piece := text.readline(MAX_ROW_BYTES + 1):
        line = piece.encode(errors="surrogateescape")
        offset += len(line)
        while len(piece) > MAX_ROW_BYTES and piece[-1] not in "\r\n":
            piece = text.readline(MAX_ROW_BYTES + 1)
            offset += len(piece.encode(errors="surrogateescape"))
        if len(line) <= MAX_ROW_BYTES:
            line = line.removeprefix(b"\xef\xbb\xbf").strip()  # files joined end to end keep their byte order marks
        if line:
            ended = piece.endswith(("\n", "\r"))
            yield Line(number, line, ended, offset if is_utf8 and ended else None)
        number += 1


def _parquet_lines(source: io.BufferedReader) -> Iterator[Line]:
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(source).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Line(number, json.dumps(row, default=str).encode())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source.name} is not a whole Parquet file: {first_line(error)}") from None
