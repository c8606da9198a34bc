import pyarrow
import pyarrow.parquet
import pytest

from asyncrl.envs.datafile import DataFile
from asyncrl.errors import ProblemError, UserError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_rows_read_the_same_however_the_file_was_saved(path, encoding, ending):
    path.write_bytes(ending.join(['{"a": "é\u2028"}', "", '{"a": NaN}']).encode(encoding))
    data = DataFile(path)
    assert [data.row(index) for index in data.indices] == [{"a": "é\u2028"}, {"a": None}]
    assert data.where(1) == "data.jsonl line 3"


@pytest.mark.parametrize("line", [b'{"a": ', b'"text"', b'{"a": "\xe9"}', b'{"a": "\\ud800"}', b"[" * 100_000])
def test_bad_line_fails_alone(path, line):
    path.write_bytes(b'{"a": 1}\n' + line + b'\n{"a": 3}')
    data = DataFile(path)
    with pytest.raises(ProblemError):
        data.row(1)
    assert data.row(2) == {"a": 3}


@pytest.mark.parametrize(("text", "message"), [("\n", "no rows"), ('[{"a": 1}]', "JSON Lines"), ("{\n}", "JSON Lines")])
def test_file_of_another_kind_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        DataFile(path)


def test_editing_the_file_does_not_change_a_running_process(path):
    path.write_text('{"a": 1}')
    data = DataFile(path)
    path.write_text('{"a": 22}')
    assert data.row(0) == {"a": 1}


def test_parquet_reads_as_rows_and_a_damaged_one_is_named(tmp_path):
    path, rows = (
        tmp_path / "data.parquet",
        [{"messages": [{"role": "user", "content": "é\n"}], "n": n} for n in range(2000)],
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    data = DataFile(path)
    assert ([data.row(index) for index in data.indices], data.where(1)) == (rows, "data.parquet row 2")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="not a whole Parquet file"):
        DataFile(path)


def test_folder_is_read_in_the_order_of_its_files_names(tmp_path):
    for name in ("b.jsonl", "a.jsonl", ".hidden.jsonl", "notes.txt"):
        (tmp_path / name).write_text(f'\n{{"in": "{name}"}}')
    data = DataFile(tmp_path)
    assert [(data.row(i)["in"], data.where(i)) for i in data.indices] == [
        (f"{n}.jsonl", f"{n}.jsonl line 2") for n in "ab"
    ]


def test_row_past_the_limit_fails_alone(path):
    path.write_text(f'{{"a": "{"x" * 20_000_000}"}}\n{{"a": 2}}')
    data = DataFile(path)
    with pytest.raises(ProblemError, match="larger than 8 MB"):
        data.row(0)
    assert (data.row(1), data.where(1)) == ({"a": 2}, "data.jsonl line 2")
