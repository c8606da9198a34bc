"""Which files are data, and opening one whatever its format, compression and encoding."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from asyncrl.data import json_text, tables
from asyncrl.data.lines import Line, Mark
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.runtime.files import text_encoding

_TABLES = {".csv", ".tsv"}
_FORMATS = {".jsonl", ".ndjson", ".json", ".parquet", *_TABLES}
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".arrow"}
_ADVICE = "Save it as JSON Lines, JSON, CSV, TSV or Parquet."


def data_files(folder: Path) -> list[Path]:
    """Hidden files, those of other kinds (such as .tmp) and folders within are not data."""
    files = (each for each in folder.iterdir() if _suffix(each) in _FORMATS | _OTHER_FORMATS)
    return sorted(each for each in files if not each.name.startswith(".") and not each.is_dir())


def place_in(path: Path, number: int) -> str:
    return f"{path.name} {'row' if _suffix(path) == '.parquet' else 'line'} {number}"


def read_lines(path: Path, growing_from: Mark | None = None, typed: bool = True) -> Iterator[Line]:
    """Those that are not blank. Of a file that is growing, a last one that may be unfinished is left out."""
    try:
        with path.open("rb") as file:
            is_zipped = file.peek(2).startswith(b"\x1f\x8b")
            source = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if is_zipped else file
            opening = source.peek(4096)[:4096]
            if _suffix(path) in _OTHER_FORMATS or opening.startswith(b"PK\x03\x04"):
                raise UserError(f"{path} is a spreadsheet or an archive. {_ADVICE}")
            if _suffix(path) == ".parquet" or opening.startswith(b"PAR1\x15"):
                yield from _parquet_lines(source, path)
            else:
                yield from _text_lines(source, path, opening, growing_from, not is_zipped, typed)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {first_line(error)}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Mend the path.") from None
    except UnicodeError:
        raise UserError(f"{path} begins as UTF-16 or UTF-32, but does not go on so. Save it as UTF-8.") from None


def _text_lines(
    source: IO[bytes], path: Path, opening: bytes, start: Mark | None, seeks: bool, typed: bool
) -> Iterator[Line]:
    """Bytes that are not UTF-8 pass through, to fail their own row and no other."""
    encoding = text_encoding(opening).removesuffix("-sig")
    if start and start.offset:
        source.seek(start.offset)
    text = io.TextIOWrapper(source, encoding, "surrogateescape", newline="")
    beginning = opening.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")
    is_json = _suffix(path) not in _TABLES and (_suffix(path) in _FORMATS or beginning.startswith(("{", "[")))
    if not is_json:
        return tables.lines(text, path, start is not None, typed)
    if json_text.is_document(beginning, _suffix(path) == ".json") and not (start and start.offset):
        return json_text.document_lines(text, path)
    return json_text.lines(text, start, seeks and encoding == "utf-8")


def _parquet_lines(source: IO[bytes], path: Path) -> Iterator[Line]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(source)
        batches = file.iter_batches(32 if "binary" in str(file.schema_arrow) else 1024)
        rows = (row for batch in batches for row in _widened(batch).to_pylist())
        for number, row in enumerate(rows, 1):
            yield Line.of(number, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def _widened(batch: Any) -> Any:
    """By way of text, or a float32's 0.1 would be 0.10000000149."""
    for place, column in enumerate(batch.columns):
        if str(column.type) == "float":
            batch = batch.set_column(place, batch.schema.names[place], column.cast("string").cast("float64"))
    return batch


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
