import gzip
import os

import pytest

from asyncrl.data.datafile import DataFile
from asyncrl.data.followed import Followed
from asyncrl.runtime.errors import ProblemError, UserError

WESTERN = ["Janet’s café sells pies for £3.", "What is ½ of 20°?", "Plain."]
JAPANESE = ["日本の首都はどこですか。", "表を見て、ソートしてください。", "Plain."]


def as_csv(questions):
    return "".join(f"{line}\r\n" for line in ["question", *questions])


def as_json_lines(questions):
    return "".join(f'{{"question": "{question}"}}\n' for question in questions)


def questions_in(data):
    return [data.row(index)["question"] for index in data.indices]


@pytest.mark.parametrize("reader", [DataFile, Followed])
@pytest.mark.parametrize(("name", "write"), [("a.csv", as_csv), ("a.jsonl", as_json_lines), ("a.csv.gz", as_csv)])
@pytest.mark.parametrize(("questions", "encoding"), [(WESTERN, "cp1252"), (JAPANESE, "cp932")])
def test_legacy_encoding_is_read_whole_and_named(tmp_path, caplog, reader, name, write, questions, encoding):
    path = tmp_path / name
    content = write(questions).encode(encoding)
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    data = reader(path)
    assert questions_in(data) == questions
    assert data.encodings == {path: encoding}
    assert caplog.text.count(encoding) == 1


def test_each_file_of_a_folder_has_its_own_encoding(tmp_path, caplog):
    encodings = {tmp_path / "a.csv": "utf-8", tmp_path / "b.csv": "utf-16"}
    for path, encoding in encodings.items():
        path.write_bytes(as_csv(WESTERN).encode(encoding))
    data = DataFile(tmp_path)
    assert questions_in(data) == WESTERN * 2
    assert data.encodings == encodings
    assert not caplog.text


def test_bad_byte_among_the_first_utf8_rows_is_named_with_its_line(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_json_lines(WESTERN).encode() + b'{"question": "\xe9"}\n')
    with pytest.raises(UserError, match=r"a\.jsonl: line 4 .*UTF-8"):
        DataFile(path)


def test_bad_byte_far_into_a_utf8_file_fails_only_its_row(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_json_lines(WESTERN * 1000).encode() + b'{"question": "\xe9"}\n{"question": "Last."}\n')
    data = DataFile(path)
    with pytest.raises(ProblemError, match="UTF-8"):
        data.row(3000)
    assert data.row(0) == {"question": WESTERN[0]}
    assert data.row(3001) == {"question": "Last."}


def test_utf8_rows_far_into_a_legacy_file_are_not_garbled(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(as_json_lines(WESTERN * 1000).encode("cp1252") + as_json_lines(WESTERN).encode())
    with pytest.raises(UserError, match="UTF-8"):
        DataFile(path)


def test_pipe_is_read(tmp_path):
    read_end, write_end = os.pipe()
    os.write(write_end, as_json_lines(WESTERN).encode())
    os.close(write_end)
    path = tmp_path / "a.jsonl"
    path.symlink_to(f"/dev/fd/{read_end}")
    assert questions_in(DataFile(path)) == WESTERN
    os.close(read_end)


def test_growing_file_withdraws_rows_that_an_earlier_guess_misread(tmp_path):
    path = tmp_path / "a.csv"
    questions = ["円", *JAPANESE * 3]
    path.write_bytes(as_csv(questions[:1]).encode("cp932"))
    followed = Followed(path)
    assert questions_in(followed) != questions[:1]  # One character is too little for a right guess.
    with path.open("ab") as file:
        file.write(as_csv(questions).encode("cp932")[path.stat().st_size :])
    followed.scan()
    followed.take_up()
    assert questions_in(followed) == questions


def test_gzip_file_that_is_still_being_written_gives_its_rows_so_far(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    with gzip.open(path, "wb") as file:
        file.write(as_json_lines(WESTERN).encode())
        file.flush()
        assert questions_in(Followed(path)) == WESTERN
