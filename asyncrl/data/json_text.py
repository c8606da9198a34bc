"""JSON Lines, and JSON documents: a list of rows, an object that wraps one, or objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from asyncrl.data.lines import MAX_ROW_BYTES, TOO_LARGE, Line, Mark, parse_row
from asyncrl.runtime.errors import ProblemError, UserError

_LIST = re.compile(
    r"""\[|\{\s*(?:"(?:version|name|description|license)"\s*:\s*(?:"[^"\\]*"|[\d.]+)\s*,\s*)*
    "(?:data|rows|examples|problems|items|records|train|test)"\s*:\s*\[(?=\s*\{)""",
    re.VERBOSE,
)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_READ_CHARACTERS = 1 << 16


def is_document(beginning: str, may_be_wrapped: bool) -> bool:
    return bool(re.match(r"\[|\{[ \t]*[\r\n]", beginning) or (may_be_wrapped and _LIST.match(beginning)))


def lines(text: IO[str], growing_from: Mark | None, has_offsets: bool) -> Iterator[Line]:
    start = growing_from or Mark()
    offset, number = start.offset, start.number
    while piece := text.readline(MAX_ROW_BYTES + 1):
        data = piece.encode(errors="surrogateescape")
        offset += len(data)
        if len(data) > MAX_ROW_BYTES:
            line = Line.faulty(number, TOO_LARGE)
            while len(piece) > MAX_ROW_BYTES and piece[-1] not in "\r\n":
                piece = text.readline(MAX_ROW_BYTES + 1)
                offset += len(piece.encode(errors="surrogateescape"))
        else:  # files that were joined end to end keep their byte order marks
            line = Line(number, data.removeprefix(b"\xef\xbb\xbf").strip().removesuffix(b","))
        if piece.endswith(("\n", "\r")):
            line.following = offset if has_offsets else None
        elif growing_from and not _is_whole(line):
            return
        if line.text:
            yield line
        number += 1


def _is_whole(line: Line) -> bool:
    """No part of a JSON object is itself one."""
    try:
        parse_row(line.text)
    except ProblemError:
        return False
    return True


def document_lines(text: IO[str], path: Path) -> Iterator[Line]:
    """A value at a time, so that the file may be larger than memory."""
    decode, held = json.JSONDecoder().raw_decode, text.read(_READ_CHARACTERS)
    at = counted = 0
    number, is_open = 1, False
    if opening := _LIST.match(held, at := _skip(held, 0)):
        at, is_open = opening.end(), True
    while True:
        at = _skip(held, at)
        number, counted = number + _breaks(held, counted, at), at
        if is_open and held.startswith("]", at):
            rest = held[at + 1 :] + text.read(_READ_CHARACTERS)
            if rest.strip() and opening and (opening[0] == "[" or re.search(r"[\r\n]\{|\[\s*\{", rest)):
                raise UserError(f"{path} line {number}: more rows follow the list that ends here. Keep one list.")
            return
        try:
            end = decode(held, at)[1]
        except (ValueError, RecursionError) as error:
            if len(held) - at <= MAX_ROW_BYTES and (more := text.read(max(_READ_CHARACTERS, len(held) - at))):
                held, at, counted = held[at:] + more, 0, 0
                continue
            if at == len(held) and not is_open:
                return
            raise UserError(f"{path} {_fault(error, held, at, number)}") from None
        yield Line(number, held[at:end].encode(errors="surrogateescape"))
        at = end


def _fault(error: Exception, held: str, at: int, number: int) -> str:
    where = getattr(error, "pos", at)
    if len(held) - at > MAX_ROW_BYTES and (where > len(held) - 100 or "Unterminated" in str(error)):
        return f"line {number}: {TOO_LARGE}"
    cause = "it ends too soon" if where >= len(held) else getattr(error, "msg", error)
    return f"line {number + _breaks(held, at, where)}: not valid JSON ({cause})."


def _skip(text: str, at: int) -> int:
    return match.end() if (match := _BETWEEN.match(text, at)) else at


def _breaks(text: str, start: int, end: int) -> int:
    return text.count("\n", start, end)
