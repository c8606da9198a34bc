import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.data import chats as forms
from asyncrl.data import preferences, sheet
from asyncrl.data.rows import normalize_row
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.reading import held_out_keys
from tests.envs.styles import STYLES
from tests.staging import CHATS, PAIRS


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def trained(renderer, sequences):
    return [renderer.tokenizer.decode([t for t, on in zip(*each, strict=True) if on]) for each in sequences]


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
    assert [messages for messages, _ in forms.chats(normalize_row(row))] == [[user("Add.\n\n1 2"), assistant("3")]]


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
    assert (ranking.prompt, list(map(len, ranking.replies))) == (opening, [3, 1])
    with pytest.raises(ProblemError, match="share no opening"):
        preferences.ranking({"chosen": [user("a"), assistant("b")], "rejected": [user("z"), assistant("b")]})


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "form", [{"content": "<think>\nwhy\n</think>\n\nso"}, {"content": "so", "reasoning_content": "why"}]
)
def test_reasoning_of_every_turn_is_trained_on_whatever_the_template_strips(style, form):
    renderer = Renderer(STYLES[style].tokenizer())
    messages = [user("one"), {"role": "assistant", **form}, user("two"), {"role": "assistant", **form}]
    opened = "" if style == "deepseek-r1" else "<think>\n"
    reply = f"{opened}why\n</think>\n\nso{STYLES[style].special[0]}"
    for whole in (False, True):
        assert "".join(trained(renderer, renderer.build_sft_sequences(messages, [1, 3], whole))) == reply * 2
    tokens, mask = renderer.build_sft_sequences(messages, [1, 3])[-1]
    prompt = renderer.build_generation_prompt(messages[:3]).to_ints()
    assert (tokens[: len(prompt)], all(mask[len(prompt) :])) == (prompt, True)


@pytest.mark.parametrize("style", STYLES)
def test_tool_call_is_trained_as_the_model_writes_it_and_its_result_is_not(style):
    renderer = Renderer(STYLES[style].tokenizer())
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [
        user("Add."),
        assistant("", tool_calls=[call]),
        {"role": "tool", "content": "RESULT"},
        assistant("five"),
    ]
    text = "".join(trained(renderer, renderer.build_sft_sequences(messages, [1, 3])))
    assert STYLES[style].call in text
    assert text.endswith(f"five{STYLES[style].special[0]}")
    assert "RESULT" not in text


@pytest.mark.parametrize(("train_on", "expected"), [("all", "b<|im_end|>f<|im_end|>"), ("last", "f<|im_end|>")])
async def test_only_the_chosen_assistant_tokens_count(staging, files, train_on, expected):
    chat = [
        user("a<|im_end|>"),
        assistant("b"),
        user("c"),
        assistant("d", weight=0),
        user("e"),
        assistant("f"),
        user("g"),
    ]
    staging.write([{"messages": chat}])
    (((datum,),),) = [(await staging.plan("sft", f"train_on={train_on}")).train.take(None, 0)]
    inputs = datum.loss_fn_inputs
    assert files.tokenizer.decode(inputs["target_tokens"][inputs["weights"] > 0].tolist()) == expected


async def test_cut_reply_gets_no_end_token(staging, files):
    staging.write([{"prompt": "a", "completion": "b" * 50}])
    ((datum,),) = (await staging.plan("sft", "max_length=30")).train.take(None, 0)
    assert (datum.model_input.length, files.tokenizer.decode(datum.loss_fn_inputs["target_tokens"][-1:].tolist())) == (
        29,
        "b",
    )


async def test_unusable_chats_are_skipped_with_their_lines(staging, caplog):
    bad = [{"messages": [user("a")]}, {"prompt": "a", "completion": " "}, "{", {"prompt": "a" * 300, "completion": "b"}]
    staging.write([*CHATS[:2], *bad, bad[0]])
    plan = await staging.plan("sft")
    assert (plan.train.count, plan.skipped) == (2, 5)
    for said in (
        "skipped 5 of 7",
        "2 (rows.jsonl line 3, 7): no assistant turn",
        "line 4): a reply is empty",
        "line 6): its prompt",
    ):
        assert said in caplog.text
    staging.write(bad)
    with pytest.raises(UserError, match="none of the 4 rows"):
        await staging.plan("sft")


@pytest.mark.parametrize("stage", ["dpo", "reward-model"])
async def test_unusable_pairs_are_skipped_with_their_lines(staging, caplog, stage):
    replies = [("same", "same"), ("", "b"), ("a" * 40 + "x", "a" * 40 + "y")]
    staging.write([PAIRS[0], *({"prompt": "p", "chosen": a, "rejected": b} for a, b in replies)])
    assert (await staging.plan(stage, "max_length=50")).skipped == 3
    for said in (
        "line 2): the replies are identical",
        "line 3): a reply is empty",
        "line 4): the replies are equal once cut",
    ):
        assert said in caplog.text


async def test_held_out_prompts_are_in_no_training_row_and_are_the_same_for_each_stage(staging, files):
    staging.write(
        {"prompt": f"{say} {n}.", "chosen": "a", "rejected": say} for n in range(40) for say in ("Say", "say ")
    )
    plans = [await staging.plan(stage, "held_out=0.25") for stage in ("sft", "dpo", "reward-model")]
    held_out = plans[0].held_out.indices
    assert 8 <= len(held_out) <= 40
    assert not {number // 2 for number in held_out} & {number // 2 for number in plans[0].train.indices}
    assert [plan.held_out.indices for plan in plans] == [held_out] * 3


@given(st.sets(st.integers(0, 2**56 - 1), min_size=2), st.floats(0.01, 0.99))
def test_split_leaves_prompts_on_both_sides(keys, share):
    assert 0 < len(held_out_keys(keys, share)) < len(keys)


@given(st.text())
def test_any_text_comes_back_from_a_sheet(text):
    assert sheet.unescape_cell(sheet.escape_cell(text)) == text


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-3", "@x", "\t=1", "007", "1/2", "TRUE", "May 5", "'tis", "$5"])
def test_cell_that_a_spreadsheet_would_convert_is_text(text):
    data = sheet.written([{"prompt": text, "reply_a": text, "reply_b": "Plain."}])
    assert list(csv.reader(io.StringIO(data.decode("utf-8-sig"))))[1] == [f"'{text}", f"'{text}", "Plain.", ""]


async def test_numbers_in_a_table_are_trained_on_as_they_are_written(staging, files):
    path = staging.write(["prompt,output", 'a,"1,000"', "b,2.50", "c,3"], "rows.csv")
    rows = (await staging.plan("sft", f"data={path}")).train.take(None, 0)
    texts = [files.tokenizer.decode(datum.model_input.to_ints()).rpartition("\n")[2] for (datum,) in rows]
    assert texts == ["1,000", "2.50", "3"]


def test_system_prompt_history_and_reasoning_beside_a_prompt_are_read():
    row = {"system_prompt": "S", "history": [["a", "b"]], "question": "c", "reasoning_content": "why", "response": "d"}
    system, *rest = forms.chats(row)[0][0]
    assert (system["content"], rest) == (
        "S",
        [user("a"), assistant("b"), user("c"), assistant("d", reasoning_content="why")],
    )


async def test_fields_that_the_model_is_not_shown_are_named(staging, caplog):
    staging.write(
        [{"id": "x", "n": 5, "question": "Which?", "choices": ["p", "q"], "solution": "p it is", "answer": "first"}]
    )
    await staging.plan("sft")
    assert "not shown these fields: answer, choices." in caplog.text
    await staging.plan("sft", "reply_field=answer")
    assert "not shown these fields: choices, solution." in caplog.text


@pytest.mark.parametrize(
    ("stage", "row", "said"),
    [
        ("sft", {"prompt": "a", "completion": "b", "label": False}, "reply is bad"),
        ("sft", {"messages": [user("a"), assistant("b", weight=0.5)]}, "neither 0 nor 1"),
        ("sft", {"messages": [user("a"), assistant("b", train=False)]}, "no assistant turn"),
        ("sft", {"prompt": "a", "completion": str([assistant("b")])}, "as Python prints it"),
        ("sft", {"prompt": "a", "completion": "b<|im_end|>"}, "own end token"),
        ("dpo", {"prompt": "a", "answers": ["b", "c"], "ranking": [1, 0]}, "holds numbers"),
    ],
)
async def test_row_that_would_train_something_else_than_it_means_is_skipped(staging, stage, row, said):
    staging.write([row])
    with pytest.raises(UserError, match=said):
        await staging.plan(stage)


async def test_chat_is_held_out_with_its_own_beginning_whatever_else_is_in_the_file(staging):
    chats = [[user(f"q{n}"), assistant("a"), user("more"), assistant("b")][:end] for n in range(60) for end in (2, 4)]
    found = []
    for count in (120, 80):
        staging.write({"messages": chat} for chat in chats[:count])
        found.append((await staging.plan("sft", "train_on=last", "held_out=0.3")).held_out.indices)
    assert sorted(number ^ 1 for number in found[0]) == found[0]
    assert found[1] == [number for number in found[0] if number < 80]


async def test_cut_reply_of_printed_rollouts_gets_no_end_token(staging):
    staging.write([{"problem": {"prompt": "a"}, "text": ["b", "c"], "rewards": [1, 0], "truncated": [False, True]}])
    (group,) = (await staging.plan("offline")).train.take(None, 0)
    assert [len(turn.tokens) for turn in group.turns] == [2, 1]
