"""Reads CSV and TSV as spreadsheets save them. The first lines show the delimiter, the header and the column types."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from asyncrl.data.cells import AmbiguousCell, CellParser, infer_cell_parser
from asyncrl.data.raw_row import MAX_ROW_BYTES, TOO_LARGE, RawRow
from asyncrl.data.rows import ANSWER_FIELDS, PROMPT_FIELDS, normalize_name
from asyncrl.runtime.errors import UserError

_DELIMITERS = ",\t;|"
_LAYOUT_SAMPLE_LINES = 200
_HEADER_CANDIDATE_ROWS = 30
_TYPE_SAMPLE_ROWS = 1000
_MAX_UNNAMED_COLUMNS = 16_384  # This is the width of an Excel sheet. Every row gets a field for every column.
_USUAL_COLUMNS = {*PROMPT_FIELDS, *ANSWER_FIELDS, "completion", "chosen"}
_TEXT_COLUMNS = {"completion", "question", "problem", "text"}  # These stay text even if they look like numbers.


class _Record(NamedTuple):
    """The cells of one row, and the line on which the row starts."""

    line_number: int
    cells: list[str]


class _LayoutScore(NamedTuple):
    """How likely a row is to be the header, under one delimiter. Earlier fields outweigh later ones."""

    has_usual_name_among_several: bool
    has_usual_name: bool
    is_full_width: bool
    table_has_several_columns: bool
    negated_line_number: int
    rows_of_common_width: int
    common_width: int


def read_table(text: IO[str], path: Path, is_growing: bool, typed: bool) -> Iterator[RawRow]:
    """Yields the rows below the header. Unless `typed` is set, the cells stay text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _physical_lines(text, path, is_growing)
    first_lines = list(islice(lines, _LAYOUT_SAMPLE_LINES))
    if not first_lines:
        return
    delimiter, header_line = _infer_layout(first_lines)
    records = _records(chain(first_lines, lines), delimiter, path, is_growing)
    header = next((record.cells for record in records if record.line_number >= header_line), None)
    if header is None:
        return
    names = _column_names(header, f"{path} line {header_line}")
    first_records = list(islice(records, _TYPE_SAMPLE_ROWS))
    parsers: dict[str, CellParser] = {}
    for column, name in enumerate(names):
        if typed and name not in _TEXT_COLUMNS:
            cells = [record.cells[column] for record in first_records if column < len(record.cells)]
            parsers[name] = infer_cell_parser(cells, delimiter)
        else:
            parsers[name] = str
    for record in chain(first_records, records):
        if record.cells == header:  # Files that were concatenated repeat their header.
            continue
        row = _parse_record(record, parsers, delimiter)
        if is_growing:  # A column's type may change as rows arrive, and the row must stay the same row.
            row.identity = json.dumps(record.cells).encode()
        yield row


def _parse_record(record: _Record, parsers: dict[str, CellParser], delimiter: str) -> RawRow:
    line_number, cells = record
    width = len(parsers)
    if len(cells) > width and not _is_blank(cells[width:]):
        advice = f"Put a cell that holds {delimiter!r} in double quotes."
        return RawRow.from_error(line_number, f"{len(cells)} cells, where the header has {width}. {advice}")
    row = dict.fromkeys(parsers)
    try:
        for (name, parse), cell in zip(parsers.items(), cells, strict=False):
            if cell and not cell.isspace():
                row[name] = parse(cell)
    except AmbiguousCell as error:
        return RawRow.from_error(line_number, str(error))
    return RawRow.from_value(line_number, row)


def _physical_lines(text: IO[str], path: Path, is_growing: bool) -> Iterator[str]:
    """Yields the file's lines. In a growing file, it leaves out a last line that has no ending yet."""
    line_number = 1
    while line := text.readline(MAX_ROW_BYTES + 1):
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{path} line {line_number}: {TOO_LARGE}")
        if not is_growing or line.endswith(("\n", "\r")):
            yield line.removeprefix("\ufeff")
        line_number += 1


def _records(lines: Iterable[str], delimiter: str, path: Path, is_growing: bool) -> Iterator[_Record]:
    """Yields the rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if not _is_blank(cells):
                yield _Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        if is_growing and "end of data" in str(error):
            return
        if "limit" in str(error):
            raise UserError(f"{path} line {line_number}: {TOO_LARGE}") from None
        raise UserError(
            f"{path} line {line_number}: a quote is not closed, or text follows it. "
            'Put such a cell in quotes as a whole, and write each " within it as "".'
        ) from None


def _infer_layout(lines: list[str]) -> tuple[str, int]:
    """Returns the delimiter and the header's line number.

    The header is the first row that has a usual column name, or else the first that is as wide as the rest.
    """
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])  # Excel's way to state the delimiter
    best_score = None
    best_layout = (",", 1)
    for delimiter in declaration[1] if declaration else _DELIMITERS:
        records = _trial_records(lines, delimiter)
        if declaration:
            records = [record for record in records if record.line_number != 1]
        if not records:
            continue
        widths = Counter(len(record.cells) for record in records)
        row_count, width = max((count, width) for width, count in widths.items())
        for record in records[:_HEADER_CANDIDATE_ROWS]:
            score = _score_as_header(record, width, row_count)
            if best_score is None or score > best_score:
                best_score = score
                best_layout = (delimiter, record.line_number)
    return best_layout


def _trial_records(lines: list[str], delimiter: str) -> list[_Record]:
    """Returns the rows that are not blank, as far as they can be read with a delimiter that may be wrong."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = []
    line_number = 1
    with suppress(csv.Error):
        for cells in reader:
            if not _is_blank(cells):
                records.append(_Record(line_number, cells))
            line_number = reader.line_num + 1
    return records


def _score_as_header(record: _Record, common_width: int, rows_of_common_width: int) -> _LayoutScore:
    names = [normalize_name(cell) for cell in record.cells if cell.strip()]
    has_usual_name = not _USUAL_COLUMNS.isdisjoint(names)
    return _LayoutScore(
        has_usual_name_among_several=has_usual_name and len(names) > 1,
        has_usual_name=has_usual_name,
        is_full_width=len(record.cells) >= common_width and len(names) >= min(2, common_width),
        table_has_several_columns=common_width > 1,
        negated_line_number=-record.line_number,
        rows_of_common_width=rows_of_common_width,
        common_width=common_width,
    )


def _column_names(header: list[str], where: str) -> list[str]:
    names = [normalize_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    if names.count("") > _MAX_UNNAMED_COLUMNS:
        raise UserError(f"{where}: more than {_MAX_UNNAMED_COLUMNS} columns have no name. Remove them.")
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(
                f'{where}: two columns are named "{name:.60}". Rename one, or add the header if it has none.'
            )
    return names


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))
