"""What a stage makes of its rows: the tokens that it trains on, and the rows that it skips or holds out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.runtime.errors import UserError
from asyncrl.stages.reading import held_out_keys
from tests.staging import CHATS, PAIRS


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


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
    plan = await staging.plan("sft", f"train_on={train_on}")
    [[datum]] = plan.train.take(None, 0)
    inputs = datum.loss_fn_inputs
    assert files.tokenizer.decode(inputs["target_tokens"][inputs["weights"] > 0].tolist()) == expected


async def test_cut_reply_gets_no_end_token(staging, files):
    staging.write([{"prompt": "a", "completion": "b" * 50}])
    plan = await staging.plan("sft", "max_length=30")
    [[datum]] = plan.train.take(None, 0)
    assert datum.model_input.length == 29
    assert files.tokenizer.decode(datum.loss_fn_inputs["target_tokens"][-1:].tolist()) == "b"


async def test_unusable_chats_are_skipped_with_their_lines(staging, caplog):
    bad = [{"messages": [user("a")]}, {"prompt": "a", "completion": " "}, "{", {"prompt": "a" * 300, "completion": "b"}]
    staging.write([*CHATS[:2], *bad, bad[0]])
    plan = await staging.plan("sft")
    assert plan.train.count == 2
    assert plan.skipped == 5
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


async def test_numbers_in_a_table_are_trained_on_as_they_are_written(staging, files):
    path = staging.write(["prompt,output", 'a,"1,000"', "b,2.50", "c,3"], "rows.csv")
    plan = await staging.plan("sft", f"data={path}")
    rows = plan.train.take(None, 0)
    texts = [files.tokenizer.decode(datum.model_input.to_ints()).rpartition("\n")[2] for (datum,) in rows]
    assert texts == ["1,000", "2.50", "3"]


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
    rows = []
    for n in range(60):
        beginning = [user(f"q{n}"), assistant("a")]
        rows.append({"messages": beginning})
        rows.append({"messages": [*beginning, user("more"), assistant("b")]})

    async def held_out_indices(count):
        staging.write(rows[:count])
        plan = await staging.plan("sft", "train_on=last", "held_out=0.3")
        return plan.held_out.indices

    held_out = await held_out_indices(120)
    partners = [index ^ 1 for index in held_out]
    assert sorted(partners) == held_out
    assert await held_out_indices(80) == [index for index in held_out if index < 80]


async def test_cut_reply_of_printed_rollouts_gets_no_end_token(staging):
    staging.write([{"problem": {"prompt": "a"}, "text": ["b", "c"], "rewards": [1, 0], "truncated": [False, True]}])
    plan = await staging.plan("offline")
    [group] = plan.train.take(None, 0)
    assert [len(turn.tokens) for turn in group.turns] == [2, 1]


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward-model", "offline"])
async def test_plan_names_the_encoding_of_its_file(staging, stage):
    path = staging.folder / "rows.csv"
    path.write_text("prompt,chosen,rejected,reward\nCafé?,yes,no,1\nCafé?,no,yes,0\n", encoding="utf-16")
    plan = await staging.plan(stage, f"data={path}")
    assert plan.encodings == {path: "utf-16"}


async def test_plan_names_the_encoding_of_eval_data(staging):
    data = staging.write(CHATS[:6])
    eval_data = staging.write(CHATS[6:], "test.jsonl")
    plan = await staging.plan("sft", f"eval_data={eval_data}")
    assert plan.encodings == {data: "utf-8", eval_data: "utf-8"}
