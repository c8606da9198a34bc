"""Finds the data files in a folder, and reads one whatever its format, compression and encoding."""

import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

from asyncrl.data.json_rows import is_document, read_json_document, read_json_lines
from asyncrl.data.raw_row import RawRow, ResumePoint
from asyncrl.data.tables import read_table
from asyncrl.runtime.encoding import MixedEncodings, is_legacy_encoding, stream_encoding, text_encoding
from asyncrl.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".arrow"}
_DATA_SUFFIXES = {".parquet", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_UNSUPPORTED_SUFFIXES}
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURE = b"PK\x03\x04"
_PARQUET_SIGNATURE = b"PAR1\x15"
_GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
_OPENING_BYTES = 4096
_TOOL_FIELDS = ("tool_calls", "function_call", "tools", "functions")


def data_files(folder: Path) -> list[Path]:
    """Returns a folder's data files by name, without hidden files, subfolders and other kinds such as .tmp."""
    files = [path for path in folder.iterdir() if _suffix(path) in _DATA_SUFFIXES]
    return sorted(path for path in files if not path.name.startswith(".") and not path.is_dir())


def row_location(path: Path, number: int) -> str:
    """Returns a row's location for messages, such as "train.jsonl line 41"."""
    unit = "row" if _suffix(path) == ".parquet" else "line"
    return f"{path.name} {unit} {number}"


def warn_if_guessed(path: Path, encoding: str) -> None:
    if is_legacy_encoding(encoding):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path, encoding)


class FileReader:
    """Iterates over the rows of one file. It raises `UserError` if the file as a whole cannot be read.

    With `growing_from`, reading starts at that point, and a last row that may be unfinished is left out. Unless `typed`
    is set, a table's cells stay text.
    """

    def __init__(self, path: Path, growing_from: ResumePoint | None = None, typed: bool = True) -> None:
        self._path = path
        self._growing_from = growing_from
        self._typed = typed
        self.encoding: str | None = None
        """The codec of a text file, once iteration has begun. It stays None for Parquet and when reading resumes."""

    def __iter__(self) -> Iterator[RawRow]:
        path = self._path
        try:
            with path.open("rb") as file:
                yield from self._read(file)
        except _GZIP_ERRORS as error:
            raise UserError(f"{path} is not a whole gzip file: {first_line(error)}") from None
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}. Mend the path.") from None
        except MixedEncodings as error:
            raise UserError(f"{path}: {error.reason}. Save the whole file as UTF-8.") from None
        except UnicodeError:
            raise UserError(f"{path} begins as {self.encoding}, but does not go on so. Save it as UTF-8.") from None

    def _read(self, file: io.BufferedReader) -> Iterator[RawRow]:
        path = self._path
        is_compressed = file.peek(2).startswith(_GZIP_SIGNATURE)
        source = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if is_compressed else file
        opening = source.peek(_OPENING_BYTES)[:_OPENING_BYTES]
        if _suffix(path) in _UNSUPPORTED_SUFFIXES or opening.startswith(_ZIP_SIGNATURE):
            raise UserError(f"{path} is a spreadsheet or an archive. Save it as JSON Lines, JSON, CSV, TSV or Parquet.")
        if _suffix(path) == ".parquet" or opening.startswith(_PARQUET_SIGNATURE):
            return _read_parquet(source, path)
        if self._growing_from and self._growing_from.offset:
            # Only JSON Lines in plain UTF-8 ever gets a resume point.
            source.seek(self._growing_from.offset)
            return read_json_lines(_decoded(source, "utf-8"), self._growing_from, is_resumable=not is_compressed)

        self.encoding = _find_encoding(source, opening) if file.seekable() else text_encoding(opening)
        codec = self.encoding.removesuffix("-sig")  # The readers drop the byte order mark, and count its bytes.
        text = _decoded(source, codec)
        beginning = opening.decode(codec, "ignore").lstrip("\ufeff \t\r\n")
        if not _is_json(path, beginning):
            return read_table(text, path, is_growing=self._growing_from is not None, typed=self._typed)
        if is_document(beginning, may_be_wrapped=_suffix(path) == ".json"):
            return read_json_document(text, path)
        return read_json_lines(text, self._growing_from, is_resumable=codec == "utf-8" and not is_compressed)


def _find_encoding(source: IO[bytes], opening: bytes) -> str:
    """Returns the encoding of a seekable file, and rewinds the file."""
    try:
        encoding = stream_encoding(source)
    except EOFError:  # A gzip file that is still being written gives its rows so far, before it raises this again.
        encoding = text_encoding(opening)
    source.seek(0)
    return encoding


def _decoded(source: IO[bytes], codec: str) -> IO[str]:
    """Returns the text. Bytes that cannot be decoded pass through, so that they fail only their own row."""
    return io.TextIOWrapper(source, codec, "surrogateescape", newline="")


def _is_json(path: Path, beginning: str) -> bool:
    if _suffix(path) in _TABLE_SUFFIXES:
        return False
    return _suffix(path) in _JSON_SUFFIXES or beginning.startswith(("{", "["))


def _read_parquet(source: IO[bytes], path: Path) -> Iterator[RawRow]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(source)
        may_hold_images = "binary" in str(file.schema_arrow)
        batches = file.iter_batches(32 if may_hold_images else 1024)
        rows = (row for batch in batches for row in _with_float64(batch).to_pylist())
        has_tools = any(name in str(file.schema_arrow) for name in _TOOL_FIELDS)
        for number, row in enumerate(rows, 1):
            raw = RawRow.from_value(number, row)
            if has_tools:  # A followed row is known by its text as it is stored.
                raw = replace(RawRow.from_value(number, _without_added_nulls(row)), identity=raw.data)
            yield raw
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def _without_added_nulls(value: Any, is_in_tool: bool = False) -> Any:
    """Removes the null keys within tool calls and tools' schemas. Parquet gives each the keys of all the others."""
    if isinstance(value, list):
        return [_without_added_nulls(item, is_in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if inner is not None or not is_in_tool}
    return {key: _without_added_nulls(inner, is_in_tool or key in _TOOL_FIELDS) for key, inner in kept.items()}


def _with_float64(batch: Any) -> Any:
    """Widens float32 columns by way of text, because a direct cast turns 0.1 into 0.10000000149."""
    for index, column in enumerate(batch.columns):
        if str(column.type) == "float":
            widened = column.cast("string").cast("float64")
            batch = batch.set_column(index, batch.schema.names[index], widened)
    return batch


def _suffix(path: Path) -> str:
    """Returns the suffix that names the format, in lower case and without any ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
