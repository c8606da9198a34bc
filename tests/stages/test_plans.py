"""What a stage makes of its rows: the tokens that it trains on, and the rows that it skips or holds out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.runtime.errors import UserError
from asyncrl.stages.reading import held_out_keys
from tests.stage_project import CHATS, PAIRS


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.mark.parametrize(("train_on", "expected"), [("all", "b<|im_end|>f<|im_end|>"), ("last", "f<|im_end|>")])
async def test_only_the_chosen_assistant_tokens_count(stage_project, files, train_on, expected):
    chat = [
        user("a<|im_end|>"),
        assistant("b"),
        user("c"),
        assistant("d", weight=0),
        user("e"),
        assistant("f"),
        user("g"),
    ]
    stage_project.write([{"messages": chat}])
    plan = await stage_project.plan("sft", f"train_on={train_on}")
    [[datum]] = plan.train.take(None, 0)
    inputs = datum.loss_fn_inputs
    assert files.tokenizer.decode(inputs["target_tokens"][inputs["weights"] > 0].tolist()) == expected


async def test_cut_reply_gets_no_end_token(stage_project, files):
    stage_project.write([{"prompt": "a", "completion": "b" * 50}])
    plan = await stage_project.plan("sft", "max_length=30")
    [[datum]] = plan.train.take(None, 0)
    assert datum.model_input.length == 29
    assert files.tokenizer.decode(datum.loss_fn_inputs["target_tokens"][-1:].tolist()) == "b"


async def test_unusable_chats_are_skipped_with_their_lines(stage_project, caplog):
    bad = [{"messages": [user("a")]}, {"prompt": "a", "completion": " "}, "{", {"prompt": "a" * 300, "completion": "b"}]
    stage_project.write([*CHATS[:2], *bad, bad[0]])
    plan = await stage_project.plan("sft")
    assert plan.train.count == 2
    assert plan.skipped == 5
    for said in (
        "skipped 5 of 7",
        "2 (rows.jsonl line 3, 7): no assistant turn",
        "line 4): a reply is empty",
        "line 6): its prompt",
    ):
        assert said in caplog.text
    stage_project.write(bad)
    with pytest.raises(UserError, match="none of the 4 rows"):
        await stage_project.plan("sft")


@pytest.mark.parametrize("stage", ["dpo", "reward-model"])
async def test_unusable_pairs_are_skipped_with_their_lines(stage_project, caplog, stage):
    replies = [("same", "same"), ("", "b"), ("a" * 40 + "x", "a" * 40 + "y")]
    stage_project.write([PAIRS[0], *({"prompt": "p", "chosen": a, "rejected": b} for a, b in replies)])
    assert (await stage_project.plan(stage, "max_length=50")).skipped == 3
    for said in (
        "line 2): the replies are identical",
        "line 3): a reply is empty",
        "line 4): the replies are equal once cut",
    ):
        assert said in caplog.text


async def test_held_out_prompts_are_in_no_training_row_and_are_the_same_for_each_stage(stage_project, files):
    stage_project.write(
        {"prompt": f"{say} {n}.", "chosen": "a", "rejected": say} for n in range(40) for say in ("Say", "say ")
    )
    plans = [await stage_project.plan(stage, "held_out=0.25") for stage in ("sft", "dpo", "reward-model")]
    held_out = plans[0].held_out.indices
    assert 8 <= len(held_out) <= 40
    assert not {number // 2 for number in held_out} & {number // 2 for number in plans[0].train.indices}
    assert [plan.held_out.indices for plan in plans] == [held_out] * 3


@given(st.sets(st.integers(0, 2**56 - 1), min_size=2), st.floats(0.01, 0.99))
def test_split_leaves_prompts_on_both_sides(keys, share):
    assert 0 < len(held_out_keys(keys, share)) < len(keys)


async def test_numbers_in_a_table_are_trained_on_as_they_are_written(stage_project, files):
    path = stage_project.write(["prompt,output", 'a,"1,000"', "b,2.50", "c,3"], "rows.csv")
    plan = await stage_project.plan("sft", f"data={path}")
    rows = plan.train.take(None, 0)
    texts = [files.tokenizer.decode(datum.model_input.to_ints()).rpartition("\n")[2] for (datum,) in rows]
    assert texts == ["1,000", "2.50", "3"]


async def test_fields_that_the_model_is_not_shown_are_named(stage_project, caplog):
    stage_project.write(
        [{"id": "x", "n": 5, "question": "Which?", "choices": ["p", "q"], "solution": "p it is", "answer": "first"}]
    )
    await stage_project.plan("sft")
    assert "not shown these fields: answer, choices." in caplog.text
    await stage_project.plan("sft", "reply_field=answer")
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
async def test_row_that_would_train_something_else_than_it_means_is_skipped(stage_project, stage, row, said):
    stage_project.write([row])
    with pytest.raises(UserError, match=said):
        await stage_project.plan(stage)


async def test_chat_is_held_out_with_its_own_beginning_whatever_else_is_in_the_file(stage_project):
    rows = []
    for n in range(60):
        beginning = [user(f"q{n}"), assistant("a")]
        rows.append({"messages": beginning})
        rows.append({"messages": [*beginning, user("more"), assistant("b")]})

    async def held_out_indices(count):
        stage_project.write(rows[:count])
        plan = await stage_project.plan("sft", "train_on=last", "held_out=0.3")
        return plan.held_out.indices

    held_out = await held_out_indices(120)
    partners = [index ^ 1 for index in held_out]
    assert sorted(partners) == held_out
    assert await held_out_indices(80) == [index for index in held_out if index < 80]


async def test_cut_reply_of_printed_rollouts_gets_no_end_token(stage_project):
    stage_project.write(
        [{"problem": {"prompt": "a"}, "text": ["b", "c"], "rewards": [1, 0], "truncated": [False, True]}]
    )
    plan = await stage_project.plan("offline")
    [group] = plan.train.take(None, 0)
    assert [len(turn.tokens) for turn in group.turns] == [2, 1]


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward-model", "offline"])
async def test_plan_names_the_encoding_of_its_file(stage_project, stage):
    path = stage_project.folder / "rows.csv"
    path.write_text("prompt,chosen,rejected,reward\nCafé?,yes,no,1\nCafé?,no,yes,0\n", encoding="utf-16")
    plan = await stage_project.plan(stage, f"data={path}")
    assert plan.encodings == {path: "utf-16"}


async def test_plan_names_the_encoding_of_eval_data(stage_project):
    data = stage_project.write(CHATS[:6])
    eval_data = stage_project.write(CHATS[6:], "test.jsonl")
    plan = await stage_project.plan("sft", f"eval_data={eval_data}")
    assert plan.encodings == {data: "utf-8", eval_data: "utf-8"}
