"""Infers the type of a table's column, and parses its cells. One odd cell does not turn numbers into text."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

CellParser: TypeAlias = Callable[[str], Any]

MISSING = re.compile(r"n/a|(?-i:NA)|nan|null|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    whole_part = rf"0|[1-9]\d{{0,2}}(?:[{thousands_mark}]\d{{3}})+|[1-9]\d{{0,30}}"
    return re.compile(rf"-?(?:{whole_part})(?:[{decimal_mark}]\d+)?(?:[eE][-+]?\d{{1,2}})?", re.ASCII)


_NUMBER_BY_DECIMAL_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class AmbiguousCell(Exception):
    """A cell could mean either of two numbers."""


def infer_cell_parser(cells: list[str], delimiter: str) -> CellParser:
    """Returns the parser for a column that begins with these cells."""
    stripped = [cell.strip() for cell in cells]
    filled = [cell for cell in stripped if cell and not MISSING.fullmatch(cell)]
    readings = [_number_readings(cell) for cell in filled]
    decimal_mark = _infer_decimal_mark(readings, delimiter)
    numbers = [reading for reading in readings if (decimal_mark or ".") in reading]
    has_leading_zeros = any(re.fullmatch(r"0\d+", cell) for cell in filled)
    if 2 * len(numbers) > len(filled) and not has_leading_zeros:
        return partial(_parse_number, decimal_mark=decimal_mark)
    for parse in (_parse_boolean, _parse_json):
        if filled and not any(isinstance(parse(cell), str) for cell in filled):
            return parse
    return str


def _infer_decimal_mark(readings: list[dict[str, int | float]], delimiter: str) -> str | None:
    """Returns the column's decimal mark, or None if it could be either."""
    certain_marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
    # Unless every cell is a number, "1,2" may be a list.
    if delimiter != "," and certain_marks == {","} and all(readings):
        return ","
    if delimiter == ";" and certain_marks != {"."}:
        return None
    return "."


def _parse_number(cell: str, decimal_mark: str | None) -> Any:
    """Returns a number, None for a missing value, or else the text itself."""
    if cell.isascii() and cell.isdigit() and len(cell) < 30 and cell[0] != "0":
        return int(cell)
    text = cell.strip()
    readings = _number_readings(cell)
    if decimal_mark is None and len(set(readings.values())) > 1:
        raise AmbiguousCell(f'"{text}" may have thousands or decimals. Save it with commas between the cells.')
    if not readings and re.fullmatch(r"\(\d+(?:\.\d+)?\)|[\d.,]+-", text):
        raise AmbiguousCell(f'"{text}" may be a negative number. Write it plainly, with any minus before it.')
    if decimal_mark is None and readings:
        _, number = readings.popitem()
        return number
    if decimal_mark in readings:
        return readings[decimal_mark]
    return None if MISSING.fullmatch(text) else cell


def _number_readings(cell: str) -> dict[str, int | float]:
    """Returns the cell's value under each decimal mark that makes it a number."""
    text = cell.strip()
    # Normalizing would turn 2² into 22.
    if not text.isascii() and not any(unicodedata.category(character) == "No" for character in text):
        text = re.sub("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", "", text)
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    readings: dict[str, int | float] = {}
    for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items():
        if pattern.fullmatch(text):
            digits = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
            readings[mark] = int(digits) if digits.lstrip("-").isdigit() else float(digits)
    return readings


def _parse_boolean(cell: str) -> Any:
    return {"true": True, "false": False}.get(cell.strip().lower(), cell)


def _parse_json(cell: str) -> Any:
    """Parses an object, or a list of text or objects. A list of numbers stays text, because it may be an interval."""
    if re.match(r'\s*(?:\{\s*"|\[\s*["{])', cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
