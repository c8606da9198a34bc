"""Files that a crash or a full disk leaves whole, and text as editors save it."""

import codecs
import io
import os
import sys
from pathlib import Path
from typing import Any


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def text_encoding(opening: bytes) -> str:
    """The encoding that a file's byte order mark or first character shows, and else UTF-8."""
    if opening.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(opening) > 1 and (opening[0] == 0) != (opening[1] == 0):
        return "utf-16-le" if opening[0] else "utf-16-be"
    return "utf-8-sig"


class _Lossy(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def tolerate_lost_output() -> None:
    """A full disk or a closed pipe then fails no `print`, ours or an environment's."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Lossy(stream.fileno(), "w", closefd=False), stream.encoding, "replace", write_through=True)
        for stream in (sys.stdout, sys.stderr)
    )
