"""Pairs of replies as a CSV file for people to fill in.

A spreadsheet runs a cell that begins with "=", and makes numbers and dates of others. So such a cell is written behind
an apostrophe, which is taken off when the sheet is read.
"""

import csv
import io
import json
import re
from collections.abc import Iterable

from asyncrl.types import Row

REPLIES, VERDICT = ("reply_a", "reply_b"), "better"
_AT_RISK = re.compile(
    r"[\W\d_]|(true|false)\s*\Z|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s,./-]*\d|[a-z]{1,3}[$ ]*\d",
    re.IGNORECASE,
)


def written(rows: Iterable[Row]) -> bytes:
    """With a byte order mark, without which Excel takes it for a legacy encoding."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    writer.writerow(["prompt", *REPLIES, VERDICT])
    for row in rows:
        prompt = row["prompt"] if isinstance(row["prompt"], str) else json.dumps(row["prompt"], ensure_ascii=False)
        writer.writerow([*map(guarded, [prompt, *(row[name] for name in REPLIES)]), ""])
    return text.getvalue().encode("utf-8-sig", "replace")


def guarded(text: str) -> str:
    return f"'{text}" if _AT_RISK.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _AT_RISK.match(cell[1:]) else cell
