"""A malformed row fails alone, with a `ProblemError`, and a repetitive one takes no longer than any other."""

import time

import pytest

from asyncrl.data.chats import chats
from asyncrl.data.choices import choices_in
from asyncrl.data.datafile import DataFile
from asyncrl.data.messages import tool_schemas
from asyncrl.data.preferences import ranking
from asyncrl.data.rows import normalize_row
from asyncrl.runtime.errors import ProblemError, UserError

CALL = {"from": "function_call", "value": '{"name": "f"}'}


@pytest.mark.parametrize(
    "messages",
    [
        [CALL | {"value": "[" * 3000}],
        [{"role": "assistant", "tool_calls": 1.5, "content": [{"type": "tool_use", "name": "f"}]}],
        [{"role": "assistant", "tool_calls": 1.5, "content": "Yes"}, CALL],
    ],
    ids=["nested deeply", "a number beside parts", "a number before a call"],
)
def test_malformed_tool_call_fails_its_row(messages):
    with pytest.raises(ProblemError, match="call"):
        chats({"messages": messages})


def test_deeply_nested_schema_fails_its_row():
    schema = {}
    for _ in range(2000):
        schema = {"a": schema}
    with pytest.raises(ProblemError, match="tools"):
        tool_schemas({"tools": [schema]})


def test_reply_that_is_nested_too_deeply_for_json_stays_text():
    reply = '{"a":' * 1500
    _, [rejected] = ranking({"prompt": "Hi", "chosen": "Yes", "rejected": reply}).replies
    assert rejected["content"] == reply


def test_choices_that_are_nested_too_deeply_for_python_are_no_choices():
    assert choices_in({"choices": "[" + "-" * 7000 + "1]"}) == []


@pytest.mark.parametrize("digits", [400, 5000])
def test_reply_whose_rating_is_too_long_for_a_number_is_left_out(digits):
    completions = [{"text": "a", "score": 1}, {"text": "b", "annotations": {"a": {"Rating": "9" * digits}}}]
    assert normalize_row({"prompt": "Hi", "completions": completions})["responses"] == ["a"]


@pytest.mark.parametrize(
    ("read", "row"),
    [
        (choices_in, {"choices": "[" + "'b\\" * 15_000}),
        (chats, {"messages": [CALL | {"value": '{"name":' + " " * 60_000 + '"f"}'}]}),
        (ranking, {"chosen": "Human: Hi\nAssistant: a" + "\n" * 20_000, "rejected": "Human: Hi\nAssistant: b"}),
        (ranking, {"chosen": "x" * 40_000 + " is a", "rejected": "x" * 40_000 + " is b"}),
    ],
    ids=["escaped quotes", "spaces in a call", "line breaks in a transcript", "a long shared word"],
)
def test_repetitive_row_is_read_at_once(read, row):
    started = time.thread_time()
    read(row)
    assert time.thread_time() - started < 1


def test_wide_row_is_searched_once_for_its_choices():
    class CountingRow(dict):
        searches = 0

        def items(self):
            self.searches += 1
            return super().items()

    row = CountingRow({"Option A": "x", "option a": "later", "Option B": "y"})
    assert [choice.text for choice in choices_in(row)] == ["x", "y"]
    assert row.searches == 1


def test_header_that_is_almost_only_delimiters_is_refused(tmp_path):
    path = tmp_path / "rows.tsv"
    path.write_text("prompt" + "\t" * 127_000 + "answer\nHi\n")
    with pytest.raises(UserError, match="no name"):
        DataFile(path)
