"""What a table's cells stand for. One odd cell must not turn a column of numbers into text."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MISSING = re.compile(r"n/a|(?-i:NA)|nan|null|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)
_NUMBERS = {  # by decimal mark
    mark: re.compile(
        rf"-?(?:0|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|[1-9]\d{{0,30}})(?:[{mark}]\d+)?(?:[eE][-+]?\d{{1,2}})?",
        re.ASCII,
    )
    for mark, thousands in (".,", ",.")
}


class Ambiguous(Exception):
    pass


def cell_reader(cells: list[str], delimiter: str) -> Callable[[str], Any]:
    """From a column's first cells."""
    filled = [text for cell in cells if (text := cell.strip()) and not MISSING.fullmatch(text)]
    readings = [_readings(cell) for cell in filled]
    shown = {mark for each in readings if len(each) == 1 for mark in each}
    has_decimal_commas = delimiter != "," and shown == {","} and all(readings)  # or else "1,2" may be a list
    mark = "," if has_decimal_commas else None if delimiter == ";" and shown != {"."} else "."
    numbers = sum((mark or ".") in each for each in readings)
    if 2 * numbers > len(filled) and not any(re.fullmatch(r"0\d+", cell) for cell in filled):
        return lambda cell: _number(cell, mark)
    for read in (_truth, _structure):
        if filled and not any(isinstance(read(cell), str) for cell in filled):
            return read
    return str


def _number(cell: str, mark: str | None) -> Any:
    if cell.isascii() and cell.isdigit() and len(cell) < 30 and cell[0] != "0":
        return int(cell)
    readings = _readings(cell)
    if mark is None and len(set(readings.values())) > 1:
        raise Ambiguous(f'"{cell.strip()}" may have thousands or decimals. Save it with commas between the cells.')
    if not readings and re.fullmatch(r"\(\d+(?:\.\d+)?\)|[\d.,]+-", cell.strip()):
        raise Ambiguous(f'"{cell.strip()}" may be a negative number. Write it plainly, with any minus before it.')
    if mark is None and readings:
        return readings.popitem()[1]
    return readings.get(mark or "", None if MISSING.fullmatch(cell.strip()) else cell)


def _readings(cell: str) -> dict[str, int | float]:
    """Under each decimal mark that makes it a number."""
    text = cell.strip()
    if not text.isascii() and not any(unicodedata.category(character) == "No" for character in text):  # not 2² or ½
        text = unicodedata.normalize("NFKC", re.sub("[\xa0\u202f]", "", text)).replace("\N{MINUS SIGN}", "-")
    found: dict[str, int | float] = {}
    for mark, pattern in _NUMBERS.items():
        if pattern.fullmatch(text):
            digits = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
            found[mark] = int(digits) if digits.lstrip("-").isdigit() else float(digits)
    return found


def _truth(cell: str) -> Any:
    return {"true": True, "false": False}.get(cell.strip().lower(), cell)


def _structure(cell: str) -> Any:
    """Not a list of numbers, which is how an interval is written too."""
    with suppress(ValueError, RecursionError):
        if re.match(r'\s*(?:\{\s*"|\[\s*["{])', cell):
            return json.loads(cell)
    return cell
