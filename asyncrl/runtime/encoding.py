"""Finds the encoding of a text file."""

import io
import re
from collections.abc import Iterator
from typing import IO

# Besides Unicode, these are the code pages in which Windows saves Western European, Japanese, Chinese, Korean and
# Russian text. Other Latin code pages are left out, because a few accents cannot tell them from cp1252.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp932", "gb18030", "big5hkscs", "cp949", "cp1251"),
)
_BLOCK_BYTES = 32 << 10
_LONGEST_LINE_BYTES = 8 << 20
_MALFORMED_BYTE = re.compile("[\udc80-\udcff]")  # as the "surrogateescape" error handler decodes one
_MULTIBYTE_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")


class MixedEncodings(UnicodeDecodeError):
    """A file holds both UTF-8 and other bytes, so no one encoding can read it."""

    def __init__(self, line_number: int) -> None:
        super().__init__("utf-8", b"", 0, 0, f"line {line_number} has bytes that are not UTF-8, though other text is")


def text_encoding(data: bytes) -> str:
    """Returns the codec that decodes `data`, which is a whole file."""
    return stream_encoding(io.BytesIO(data))


def stream_encoding(stream: IO[bytes]) -> str:
    """Returns the codec that chardet finds for a seekable stream, and leaves the stream at an arbitrary position.

    Raises `MixedEncodings` if that codec would garble text that is valid UTF-8.
    """
    import chardet  # Most processes that import this module decode no file.

    guess = chardet.detect(_sample(stream), include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False)
    encoding = guess["encoding"]
    if encoding is None or encoding == "ascii":  # chardet names none for text with many control characters.
        return "utf-8"
    if is_legacy_encoding(encoding):
        _require_no_utf8(stream)
    return encoding


def is_legacy_encoding(encoding: str) -> bool:
    """Returns whether the codec is not Unicode. Such a codec can only be guessed from the text's statistics."""
    return not encoding.startswith("utf")


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the part of the stream where its first non-ASCII bytes are, or else its beginning.

    The sample starts between two characters. It may end inside one, which chardet allows for.
    """
    stream.seek(0)
    while block := stream.read(_BLOCK_BYTES):
        if not block.isascii():
            return block + stream.read(_BLOCK_BYTES)
    stream.seek(0)
    return stream.read(_BLOCK_BYTES)


def _require_no_utf8(stream: IO[bytes]) -> None:
    """Raises if the stream has a line of UTF-8 as well as bytes that are not UTF-8."""
    has_utf8 = False
    first_malformed_line = None
    for number, line in _numbered_lines(stream):
        text = line.decode("utf-8", "surrogateescape")
        malformed = len(_MALFORMED_BYTE.findall(text))
        well_formed = len(_MULTIBYTE_CHARACTER.findall(text))
        if well_formed > 2 * malformed:  # Some bytes of Japanese or Chinese text form UTF-8 by chance.
            has_utf8 = True
        if malformed and first_malformed_line is None:
            first_malformed_line = number
        if has_utf8 and first_malformed_line is not None:
            raise MixedEncodings(first_malformed_line)


def _numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields the lines with their numbers, whatever their endings. A very long line comes in several pieces."""
    stream.seek(0)
    number = 1
    while piece := stream.readline(_LONGEST_LINE_BYTES):
        for line in piece.splitlines(keepends=True):
            yield number, line
            if line.endswith((b"\n", b"\r")):
                number += 1
