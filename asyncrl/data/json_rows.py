"""Reads JSON Lines and JSON documents.

A document is a list of rows, an object that wraps such a list, or objects one after another. Streaming parsers such as
ijson do not serve here: they refuse NaN, give no line numbers, and cannot go on past a row with a bad byte.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from asyncrl.data.raw_row import MAX_ROW_BYTES, TOO_LARGE, RawRow, ResumePoint, parse_row
from asyncrl.runtime.errors import ProblemError, UserError

# This matches up to the "[" of the list of rows, which may be wrapped as in {"version": 1, "data": [...]}.
_LIST_START = re.compile(
    r"""\[|\{\s*(?:"(?:version|name|description|license)"\s*:\s*(?:"[^"\\]*"|[\d.]+)\s*,\s*)*
    "(?:data|rows|examples|problems|items|records|train|test)"\s*:\s*\[(?=\s*\{)""",
    re.VERBOSE,
)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_READ_CHARACTERS = 1 << 16
_DECODER = json.JSONDecoder()


def is_document(beginning: str, may_be_wrapped: bool) -> bool:
    """Returns whether a file that begins with this text is a document, and not JSON Lines."""
    if re.match(r"\[|\{[ \t]*[\r\n]", beginning):
        return True
    return may_be_wrapped and _LIST_START.match(beginning) is not None


def read_json_lines(text: IO[str], growing_from: ResumePoint | None, is_resumable: bool) -> Iterator[RawRow]:
    """Yields the lines that are not blank. In a growing file, it leaves out a last line that is unfinished.

    `is_resumable` says that the file is plain UTF-8, so that the offsets counted here are the file's own.
    """
    start = growing_from or ResumePoint()
    offset = start.offset
    line_number = start.line_number
    while piece := text.readline(MAX_ROW_BYTES + 1):
        data = piece.encode(errors="surrogateescape")
        offset += len(data)
        if len(data) > MAX_ROW_BYTES:
            row = RawRow.from_error(line_number, TOO_LARGE)
            while len(piece) > MAX_ROW_BYTES and piece[-1] not in "\r\n":
                piece = text.readline(MAX_ROW_BYTES + 1)
                offset += len(piece.encode(errors="surrogateescape"))
        else:
            # Files that were concatenated keep their byte order marks.
            data = data.removeprefix(b"\xef\xbb\xbf")
            row = RawRow(line_number, data.strip().removesuffix(b","))
        if piece.endswith(("\n", "\r")):
            row.next_offset = offset if is_resumable else None
        elif growing_from and not _is_complete(row):
            return
        if row.data:
            yield row
        line_number += 1


def _is_complete(row: RawRow) -> bool:
    """Returns whether the row parses, which no proper prefix of a JSON object does."""
    try:
        parse_row(row.data)
    except ProblemError:
        return False
    return True


def read_json_document(text: IO[str], path: Path) -> Iterator[RawRow]:
    """Yields a document's rows one at a time, so the file may be larger than memory."""
    buffer = _DocumentBuffer(text)
    buffer.skip_separators()
    list_start = _LIST_START.match(buffer.text, buffer.position)
    if list_start:
        buffer.advance_to(list_start.end())
    while True:
        buffer.skip_separators()
        if list_start and buffer.text.startswith("]", buffer.position):
            buffer.read_more()
            _require_no_more_rows(buffer, path, is_wrapped=list_start[0] != "[")
            return
        try:
            _, end = _DECODER.raw_decode(buffer.text, buffer.position)
        except (ValueError, RecursionError) as error:
            if buffer.unread <= MAX_ROW_BYTES and buffer.read_more():
                continue
            if buffer.unread == 0 and not list_start:
                return
            raise UserError(f"{path} {_describe_error(error, buffer)}") from None
        value = buffer.text[buffer.position : end]
        yield RawRow(buffer.line_number, value.encode(errors="surrogateescape"))
        buffer.advance_to(end)


class _DocumentBuffer:
    """The part of a document that is in memory, with a position in it and that position's line in the file."""

    def __init__(self, source: IO[str]) -> None:
        self._source = source
        self.text = source.read(_READ_CHARACTERS)
        self.position = 0
        self.line_number = 1

    @property
    def unread(self) -> int:
        return len(self.text) - self.position

    def line_number_at(self, position: int) -> int:
        return self.line_number + self.text.count("\n", self.position, position)

    def advance_to(self, position: int) -> None:
        self.line_number = self.line_number_at(position)
        self.position = position

    def skip_separators(self) -> None:
        if separators := _SEPARATORS.match(self.text, self.position):
            self.advance_to(separators.end())

    def read_more(self) -> bool:
        """Returns False at the end of the file. It doubles the unread text, so a long row takes few attempts."""
        more = self._source.read(max(_READ_CHARACTERS, self.unread))
        if more:
            self.text = self.text[self.position :] + more
            self.position = 0
        return bool(more)


def _require_no_more_rows(buffer: _DocumentBuffer, path: Path, is_wrapped: bool) -> None:
    """Raises if rows follow the "]" at the buffer's position. A wrapping object may go on with other keys."""
    rest = buffer.text[buffer.position + 1 :]
    has_more_rows = re.search(r"[\r\n]\{|\[\s*\{", rest) if is_wrapped else rest.strip()
    if has_more_rows:
        raise UserError(f"{path} line {buffer.line_number}: more rows follow the list that ends here. Keep one list.")


def _describe_error(error: Exception, buffer: _DocumentBuffer) -> str:
    error_position = getattr(error, "pos", buffer.position)
    reached_buffer_end = error_position > len(buffer.text) - 100 or "Unterminated" in str(error)
    if buffer.unread > MAX_ROW_BYTES and reached_buffer_end:
        return f"line {buffer.line_number}: {TOO_LARGE}"
    cause = "it ends too soon" if error_position >= len(buffer.text) else getattr(error, "msg", error)
    return f"line {buffer.line_number_at(error_position)}: not valid JSON ({cause})."
