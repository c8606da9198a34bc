import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from asyncrl.data.datafile import DataFile
from asyncrl.runtime.errors import ProblemError, UserError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.jsonl"


def rows_of(data):
    return [data.row(index) for index in data.indices]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_rows_read_the_same_however_the_file_was_saved(path, encoding, ending):
    path.write_bytes(ending.join(['{"a": "é\u2028"}', "", '{"a": NaN}']).encode(encoding))
    data = DataFile(path)
    assert rows_of(data) == [{"a": "é\u2028"}, {"a": None}]
    assert data.where(1) == "data.jsonl line 3"


@pytest.mark.parametrize("line", [b'{"a": ', b'"text"', b'{"a": "\\ud800"}', b"[" * 100_000])
def test_bad_line_fails_alone(path, line):
    path.write_bytes(b'{"a": 1}\n' + line + b'\n{"a": 3}')
    data = DataFile(path)
    with pytest.raises(ProblemError):
        data.row(1)
    assert data.row(2) == {"a": 3}


ROWS = [
    {"question": 'Say "é", then;\nstop.', "answer": 318, "tests": ["a, b"], "hard": True, "zip": "007"},
    {"question": "And 1,5?", "answer": -0.5, "tests": ["c"], "hard": None, "zip": "1"},
]


def table(delimiter=",", header=None, above="", below="", decimal="."):
    text = io.StringIO(above)
    text.seek(0, 2)
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(header or ROWS[0])
    for row in ROWS:
        changes = {"tests": json.dumps(row["tests"]), "answer": str(row["answer"]).replace(".", decimal)}
        writer.writerow((row | changes).values())
    return text.getvalue() + below


SAVED = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "by": "x"}, indent=1),
    "one-after-another.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "semicolons.csv": table(";", decimal=","),
    "stated.csv": table(";", above="sep=;\n"),
    "title.csv": table(above="My problems, by hand\n\n", below=",,,,\n\n"),
    "padded-title.csv": table(";", above="Questions;;;;\n;;;;\n"),
    "capitals.csv": table(header=["Question ", "ANSWER", "Tests", "Hard", "Zip", ""]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gzip"])
@pytest.mark.parametrize("name", SAVED)
def test_rows_read_the_same_in_every_format(tmp_path, name, encoding):
    path = tmp_path / (f"{name}.gz" if encoding == "gzip" else name)
    path.write_bytes(gzip.compress(SAVED[name].encode()) if encoding == "gzip" else SAVED[name].encode(encoding))
    data = DataFile(path)
    assert rows_of(data) == ROWS


def test_table_with_names_of_its_own_is_read_below_its_title(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Export\ntask;gold\nOne, two;1\nThree, four;2\n")
    data = DataFile(path)
    assert data.row(1) == {"task": "Three, four", "gold": 2}
    assert data.where(1) == "a.csv line 4"


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (",", ["1", "1,234.5", "\N{MINUS SIGN}7", "n/a", "about 4", "2²"], [1, 1234.5, -7, None, "about 4", "2²"]),
        (",", ["1", "2", "3,5", "1,234"], [1, 2, "3,5", 1234]),
        (",", ["1", "x", "n/a", "y"], ["1", "x", "n/a", "y"]),
        (";", ["1.234,5", "1.234", "1\xa0000"], [1234.5, 1234, 1000]),
        (";", ["0.5", "1.234"], [0.5, 1.234]),
        ("\t", ["0,5", "1,234"], [0.5, 1.234]),
        ("\t", ["5", "1,234"], [5, 1234]),
    ],
)
def test_numbers_are_read_as_their_column_writes_them(tmp_path, delimiter, cells, values):
    path = tmp_path / "a.csv"
    lines = [f"prompt{delimiter}answer", *(f'a{delimiter}"{cell}"' for cell in cells)]
    path.write_text("\n".join(lines))
    assert [row["answer"] for row in rows_of(DataFile(path))] == values


def test_long_array_is_read_in_pieces_and_keeps_its_line_numbers(path):
    rows = [{"n": n, "text": "]}" * (n % 50)} for n in range(5000)]
    path.write_text(json.dumps(rows, indent=1))
    data = DataFile(path)
    assert rows_of(data) == rows
    assert data.where(4999) == "data.jsonl line 19998"


def test_array_keeps_big_integers_and_reads_nan_as_null(path):
    path.write_text('[{"a": 123456789012345678901234567890}, {"a": NaN},]')
    assert rows_of(DataFile(path)) == [{"a": 123456789012345678901234567890}, {"a": None}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.json", '[{"a": 1},\n{"a": }]', "line 2: not valid JSON"),
        ("a.json", '[{"a": 1},\n', "line 2: not valid JSON .it ends too soon"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "more rows follow"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "more rows follow"),
        ("a.json", f'[\n{{"a": "{"x" * 30_000_000}"}}]', "line 2: the row is larger than 8 MB"),
        ("a.csv", f"prompt\n{'x' * 30_000_000}", "line 2: the row is larger than 8 MB"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,Prompt\na,b", 'two columns are named "prompt"'),
        ("a.csv", "prompt,answer\nOne, two,3\n", "3 cells, where the header has 2"),
        ("a.csv", "prompt;answer\na;1,234\nb;5\n", '"1,234" may have thousands or decimals'),
        ("a.csv", "prompt,answer\na,(7)\nb,5\nc,6", "may be a negative number"),
        ("a.xlsx", "PK", "spreadsheet"),
        ("a.jsonl.gz", "\x1f\x8b\x08", "not a whole gzip"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_named_with_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=message):
        DataFile(tmp_path / name).row(0)


def test_editing_the_file_does_not_change_a_running_process(path):
    path.write_text('{"a": 1}')
    data = DataFile(path)
    path.write_text('{"a": 22}')
    assert data.row(0) == {"a": 1}


def test_parquet_reads_as_rows_and_a_damaged_one_is_named(tmp_path):
    path = tmp_path / "data.parquet"
    rows = [{"messages": [{"role": "user", "content": "é\n"}], "n": n} for n in range(2000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    data = DataFile(path)
    assert rows_of(data) == rows
    assert data.where(1) == "data.parquet row 2"
    assert data.encodings == {}
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="not a whole Parquet file"):
        DataFile(path)


def test_folder_is_read_in_the_order_of_its_files_names(tmp_path):
    for name in ("b.jsonl", "a.jsonl", ".hidden.jsonl", "notes.txt"):
        (tmp_path / name).write_text(f'\n{{"in": "{name}"}}')
    data = DataFile(tmp_path)
    assert rows_of(data) == [{"in": "a.jsonl"}, {"in": "b.jsonl"}]
    assert [data.where(index) for index in data.indices] == ["a.jsonl line 2", "b.jsonl line 2"]


def test_row_past_the_limit_fails_alone(path):
    path.write_text(f'{{"a": "{"x" * 20_000_000}"}}\n{{"a": 2}}')
    data = DataFile(path)
    with pytest.raises(ProblemError, match="larger than 8 MB"):
        data.row(0)
    assert data.row(1) == {"a": 2}
    assert data.where(1) == "data.jsonl line 2"


def test_values_keep_their_spelling_and_a_row_is_not_taken_for_a_wrapper(tmp_path, path):
    pyarrow.parquet.write_table(pyarrow.table({"answer": pyarrow.array([0.1], "float32")}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("completion,answer\n3.10,3.10\n")
    path.write_text('{"test": [{"input": "1"}], "prompt": "Go."}\n')
    data = DataFile(tmp_path)
    assert rows_of(data) == [
        {"answer": 0.1},
        {"completion": "3.10", "answer": 3.1},
        {"test": [{"input": "1"}], "prompt": "Go."},
    ]
