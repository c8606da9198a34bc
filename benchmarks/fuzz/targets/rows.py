"""Data files, and the fields of their rows. An input's first byte chooses the file's format."""

import csv
import gzip
import io
import json
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet

from asyncrl.data.chats import chats
from asyncrl.data.preferences import is_comparison, ranking
from asyncrl.data.prompts import prompt_of, reference_reply, shown_choices, shown_tools
from asyncrl.data.raw_row import ResumePoint, parse_row
from asyncrl.data.readers import FileReader
from asyncrl.data.rows import normalize_row
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Row
from benchmarks.fuzz.mutator import Mutator

_NAMES = ["rows.jsonl", "rows.json", "rows.csv", "rows.parquet", "rows.jsonl.gz", "growing.csv", "growing.jsonl"]
_LINES, _DOCUMENT, _TABLE, _PARQUET, _GZIP, _GROWING_TABLE, _GROWING_LINES = range(len(_NAMES))
_ROWS_READ = 50
_FOLDER = tempfile.TemporaryDirectory()
_USER = {"role": "user", "content": "Hi"}
_ASSISTANT = {"role": "assistant", "content": "Yes"}
_CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"x": 1}'}}]}
_PARTS = _CALL | {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "f"}]}
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}
_ROWS: list[Row] = [
    {"question": "2 + 2?", "answer": 4.5, "system": "Add.", "choices": ["4", "5"]},
    {"messages": [_USER, _CALL, {"role": "tool", "content": "2"}, _ASSISTANT | {"weight": 1}], "tools": [_TOOL]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
    {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "completion": "Yes", "label": True},
    {"instruction": "Add.", "instances": [{"input": "1 1", "output": "2"}], "history": [["Hi", "Yes"]]},
    {"chosen": [_USER, _ASSISTANT], "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    {"prompt": "Hi", "responses": ["a", "b"], "scores": [1, 2]},
    {"prompt": "Hi", "reply_a": "a", "reply_b": "b", "better": "a"},
    {"conversations": [{"from": "function_call", "value": '<think>Hm.</think> <tool_call>{"name": "f"}</tool_call>'}]},
    {"messages": [_USER | {"content": [{"type": "tool_result", "content": "2"}]}, _PARTS], "loss_mask": "[0, 1]"},
    {"input": json.dumps({"messages": [_USER]}), "preferred_output": [_ASSISTANT], "non_preferred_output": "No"},
    {"prompt": "Hi", "completions": [{"text": "a", "rank": 1}, {"text": "b", "annotations": {"a": {"Rating": "3"}}}]},
    {"prompt": "Hi", "responses": '["a", "b"]', "ranking": [1, 0], "images": ["data:image/png;base64,AAAA"]},
    {"question": "Which? A) x B) y", "options": "['x' 'y']", "context": "Text", "answer": "A"},
    {"messages": [_USER | {"content": "<image>Hi", "images": ["data:image/png;base64,AAAA"]}, _ASSISTANT]},
    {"chosen": "It is so", "rejected": "It is not"},
    {"question": "Which?", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "A"},
    {"prompt": "[{'role': 'user', 'content': 'Hi'}]", "options": "array(['a' 'b'], dtype=object)"},
]


def _table(row: Row, delimiter: str) -> bytes:
    text = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    csv.writer(text, delimiter=delimiter).writerows([list(row), cells, cells])
    return text.getvalue().encode()


def _parquet(row: Row) -> bytes:
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file, compression="none", store_schema=False)
    return file.getvalue()


_FIRST_LINE = json.dumps(_ROWS[0]).encode() + b"\n"
SEEDS = [
    *(bytes([_LINES]) + json.dumps(row).encode() for row in _ROWS),
    bytes([_LINES]) + _FIRST_LINE.decode().encode("utf-16"),
    bytes([_DOCUMENT]) + json.dumps({"version": 1, "data": _ROWS[:3]}, indent=1).encode(),
    bytes([_TABLE]) + _table(_ROWS[0], ","),
    bytes([_TABLE]) + b"sep=;\n" + _table(_ROWS[6], ";"),
    bytes([_PARQUET]) + _parquet(_ROWS[0]),
    bytes([_PARQUET]) + _parquet(_ROWS[1]),
    bytes([_GZIP]) + gzip.compress(_FIRST_LINE, mtime=0),
    bytes([_GROWING_TABLE]) + _table(_ROWS[7], "\t"),
    bytes([_GROWING_LINES]) + _FIRST_LINE * 2,
]


def mutate(data: bytes, mutator: Mutator) -> bytes:
    content = data[1:]
    if data[0] in (_LINES, _DOCUMENT):
        return data[:1] + mutator.change_json(content, _ROWS)
    changed = mutator.change_bytes(content)
    if data[0] == _PARQUET and content and mutator.chance(0.8):  # Its offsets hold only while its length stays.
        at = mutator.random.randrange(len(content))
        changed = content[:at] + mutator.random.randbytes(1) + content[at + 1 :]
    return data[:1] + changed


def check(data: bytes) -> None:
    path = Path(_FOLDER.name, _NAMES[data[0] % len(_NAMES)])
    path.write_bytes(data[1:])
    reader = FileReader(path, ResumePoint() if path.stem == "growing" else None)
    try:
        raw_rows = list(islice(reader, _ROWS_READ))
    except UserError:
        return
    for raw_row in raw_rows:
        with suppress(ProblemError):
            _read_fields(parse_row(raw_row.data))


def _read_fields(row: Row) -> None:
    for read in (prompt_of, reference_reply, shown_choices, shown_tools):
        with suppress(ProblemError):
            read(row)
    normalized = normalize_row(row)
    with suppress(ProblemError):
        chats(normalized)
    if is_comparison(normalized):
        ranking(normalized)
