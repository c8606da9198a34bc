"""Writes pairs of replies as a CSV file in which people label the better one.

A spreadsheet evaluates a cell that begins with "=", and converts others to numbers and dates. Such a cell is therefore
escaped with a leading apostrophe, which is removed when the file is read back.
"""

import csv
import io
import json
import re
from collections.abc import Iterable

from asyncrl.types import Row

REPLIES = ("reply_a", "reply_b")
VERDICT = "better"
_WOULD_BE_CONVERTED = re.compile(
    r"[\W\d_]"  # a formula or a number
    r"|(true|false)\s*\Z"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s,./-]*\d"
    r"|[a-z]{1,3}[$ ]*\d",  # an amount of money
    re.IGNORECASE,
)


def written(rows: Iterable[Row]) -> bytes:
    """Returns the CSV file. It has a byte order mark, without which Excel would assume a legacy encoding."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(["prompt", *REPLIES, VERDICT])
    for row in rows:
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            prompt = json.dumps(prompt, ensure_ascii=False)
        replies = [escape_cell(row[name]) for name in REPLIES]
        writer.writerow([escape_cell(prompt), *replies, ""])
    return text.getvalue().encode("utf-8-sig", "replace")


def escape_cell(text: str) -> str:
    return f"'{text}" if _WOULD_BE_CONVERTED.match(text) else text


def unescape_cell(cell: str) -> str:
    is_escaped = cell.startswith("'") and _WOULD_BE_CONVERTED.match(cell[1:])
    return cell[1:] if is_escaped else cell
