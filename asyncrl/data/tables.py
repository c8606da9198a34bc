"""CSV and TSV as spreadsheets save them. The opening shows the delimiter, the header and each column's type."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from asyncrl.data.cells import Ambiguous, cell_reader
from asyncrl.data.lines import MAX_ROW_BYTES, TOO_LARGE, Line
from asyncrl.data.rows import ANSWER_FIELDS, PROMPT_FIELDS
from asyncrl.runtime.errors import UserError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN, _TYPED_BY = 30, 1000  # rows
_USUAL_NAMES = {*PROMPT_FIELDS, *ANSWER_FIELDS, "completion", "chosen"}
_TEXTS = {"completion", "question", "problem", "text"}  # even where they look like numbers

Record = tuple[int, list[str]]


def lines(text: IO[str], path: Path, is_growing: bool, typed: bool) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    source = _physical_lines(text, path, is_growing)
    if not (opening := list(islice(source, 200))):
        return
    delimiter, header_at = _layout(opening, path)
    records = _records(chain(opening, source), delimiter, path, is_growing)
    if (header := next((cells for number, cells in records if number >= header_at), None)) is None:
        return
    names = _names(header, f"{path} line {header_at}")
    sample = list(islice(records, _TYPED_BY))
    columns = zip_longest(names, *(cells for _, cells in sample), fillvalue="")
    readers = [str if name in _TEXTS or not typed else cell_reader(cells, delimiter) for name, *cells in columns]
    for number, cells in chain(sample, records):
        if cells != header:  # as in files that were joined end to end
            line = _line(number, cells, names, readers, delimiter)
            line.identity = json.dumps(cells).encode() if is_growing else None
            yield line


def _line(number: int, cells: list[str], names: list[str], readers: list[Callable[[str], Any]], delimiter: str) -> Line:
    if len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
        advice = f"Put a cell that holds {delimiter!r} in double quotes."
        return Line.faulty(number, f"{len(cells)} cells, where the header has {len(names)}. {advice}")
    row = dict.fromkeys(names)
    try:
        for name, read, cell in zip(names, readers, cells, strict=False):
            row[name] = read(cell) if cell and not cell.isspace() else None
    except Ambiguous as error:
        return Line.faulty(number, str(error))
    return Line.of(number, row)


def _physical_lines(text: IO[str], path: Path, is_growing: bool) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{path} line {number}: {TOO_LARGE}")
        if not is_growing or line.endswith(("\n", "\r")):
            yield line.removeprefix("\ufeff")


def _records(source: Iterable[str], delimiter: str, path: Path, is_growing: bool) -> Iterator[Record]:
    """Those that are not blank, each with its first line."""
    reader, number = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if not (is_growing and "end of data" in str(error)):
            cause = TOO_LARGE if "limit" in str(error) else "a quote is not closed, or text follows it."
            advice = ' Put such a cell in quotes as a whole, and write each " within it as "".'
            raise UserError(f"{path} line {number}: {cause}{advice * (cause != TOO_LARGE)}") from None


def _layout(opening: list[str], path: Path) -> tuple[str, int]:
    """The delimiter and the header's line: the first with usual names, or else the first as wide as the rest."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', opening[0])
    layouts = []
    for delimiter in stated[1] if stated else _DELIMITERS:
        reader, records, number = csv.reader(opening, delimiter=delimiter, skipinitialspace=True), [], 1
        with suppress(csv.Error):
            for cells in reader:
                if (names := [cell.strip().lower() for cell in cells if cell.strip()]) and not (stated and number == 1):
                    records.append((number, names, len(cells)))
                number = reader.line_num + 1
        width, rows = max(Counter(w for *_, w in records).items(), key=lambda pair: pair[::-1], default=(0, 0))
        for number, names, cells_in_it in records[:_HEADER_WITHIN]:
            is_full = cells_in_it >= width and len(names) >= min(2, width)
            is_usual = not _USUAL_NAMES.isdisjoint(names)
            score = (is_usual and len(names) > 1, is_usual, is_full, width > 1, -number, rows, width)
            layouts.append((score, (delimiter, number)))
    return max(layouts, key=lambda each: each[0])[1] if layouts else (",", 1)


def _names(header: list[str], where: str) -> list[str]:
    names = [cell.strip().lower() for cell in header]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f'{where}: two columns are named "{twice[0]:.60}". Rename one, or add the header if it has none.'
        )
    return names
