import json

import pytest

from asyncrl.data.rows import ANSWER_FIELDS, MissingField, find_field, normalize_row, whole_number


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({" Answer ": 1}, 1),
        ({"solution": 1, "TARGET": 2}, 2),
        ({"answer": 1, "Answer": 2}, 1),
        ({"ANSWER": 1, "Answer": 2}, 2),
    ],
)
def test_earliest_usual_name_is_found_in_any_case(row, answer):
    assert find_field(row, ANSWER_FIELDS, "answer_field") == answer


def test_empty_field_is_not_replaced_by_a_later_name():
    with pytest.raises(MissingField, match='"answer"') as raised:
        find_field({"answer": None, "solution": "7"}, ANSWER_FIELDS, "answer_field")
    assert raised.value.setting == "answer_field"


def test_whole_number_is_read_as_a_spreadsheet_writes_it():
    assert whole_number({"Count ": "6.0"}, "count") == 6


def test_normalized_row_keeps_the_text_that_runs_store_a_checksum_of():
    row = {"Task": "Add.", "empty": None, "Reply A": "'=1", "Scores": "[1, 2]"}
    expected = '{"task": "Add.", "reply_a": "=1", "scores": [1, 2], "prompt": "Add."}'
    assert json.dumps(normalize_row(row, prompt_field="Task")) == expected
