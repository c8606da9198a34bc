"""The formats in which rows give chats and preferences."""

import json

import pytest

from asyncrl.data import preferences
from asyncrl.data.chats import chats
from asyncrl.data.rows import normalize_row
from asyncrl.runtime.errors import ProblemError


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Add.\n\n1 2"), assistant("3")]},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"messages": json.dumps([user([{"type": "text", "text": "Add.\n\n1 2"}]), assistant("3")])},
        {"Prompt": "Add.\n\n1 2", "Completion": 3, "messages": None},
        {"prompt": [user("Add.\n\n1 2")], "completion": [assistant("3")]},
        {"messages": [user("Add.\n\n1 2")], "response": "3"},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Add.", "context": "1 2", "response": "3"},
        {"prompt": "Add.", "input": "1 2", "solution": "3", "answer": "three"},
        {"instruction": "Add.", "instances": [{"input": "1 2", "output": "3"}]},
    ],
)
def test_forms_of_a_chat_read_alike(row):
    assert [chat.messages for chat in chats(normalize_row(row))] == [[user("Add.\n\n1 2"), assistant("3")]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Is it so?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [user("Is it so?")], "chosen": [assistant("Yes")], "rejected": assistant("No")},
        {
            "prompt": "Is it so?",
            "chosen": [user("Is it so?"), assistant("Yes")],
            "rejected": [user("Is it so?"), assistant("No")],
        },
        {"chosen": "\n\nHuman: Is it so?\n\nAssistant: Yes", "rejected": "\n\nHuman: Is it so?\n\nAssistant: No"},
        {"prompt": "Human: Is it so?\n\nAssistant:", "chosen": "Yes", "rejected": "No"},
        {"chosen": "Is it so? Yes", "rejected": "Is it so? No"},
        {"question": "Is it so?", "Reply A": "No", "Reply B": "Yes", "better": " b"},
        {"prompt": "Is it so?", "ranking": ["Yes", "No"]},
        {"prompt": "Is it so?", "ranking": '["Yes", "No"]'},
        {"conversations": [{"from": "human", "value": "Is it so?"}], "chosen": assistant("Yes"), "rejected": "No"},
        {"prompt": "Is it so?", "responses": ["No", "Yes"], "scores": [1, 4.5]},
        {"prompt": "Is it so?", "responses": ["No", "Yes"], "ranks": [2, 1]},
    ],
)
def test_forms_of_a_preference_read_alike(row):
    ranking = preferences.ranking(normalize_row(row))
    assert ranking.prompt == [user("Is it so?")]
    assert len(set(ranking.ranks)) == 2
    ordered = [reply for _, reply in sorted(zip(ranking.ranks, ranking.replies, strict=True))]
    assert ordered == [[assistant("Yes")], [assistant("No")]]


def test_transcripts_part_where_they_differ():
    opening = [user("a"), assistant("b"), user("c")]
    ranking = preferences.ranking(
        {"chosen": [*opening, assistant("d"), user("e"), assistant("f")], "rejected": [*opening, assistant("g")]}
    )
    assert ranking.prompt == opening
    assert [len(reply) for reply in ranking.replies] == [3, 1]
    with pytest.raises(ProblemError, match="share no opening"):
        preferences.ranking({"chosen": [user("a"), assistant("b")], "rejected": [user("z"), assistant("b")]})


def test_system_prompt_history_and_reasoning_beside_a_prompt_are_read():
    row = {"system_prompt": "S", "history": [["a", "b"]], "question": "c", "reasoning_content": "why", "response": "d"}
    system, *rest = chats(row)[0].messages
    assert system == {"role": "system", "content": "S"}
    assert rest == [user("a"), assistant("b"), user("c"), assistant("d", reasoning_content="why")]
