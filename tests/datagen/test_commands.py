"""Runs `feedback` and `constitutional`, and gives what they write to the stages that train on it."""

import csv
import json
import re

import pytest
from aiohttp import web

from asyncrl.data import preferences
from asyncrl.data.rows import normalize_row
from asyncrl.runtime.errors import UserError
from asyncrl.stages.reading import open_data
from tests.envs.judges.standin import serving
from tests.stage_project import CHATS, StageProject

MESSAGES = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
# A spreadsheet would take the first five prompts for formulas.
PROMPTS = [*({"prompt": f"={n}+1"} for n in range(5)), {"messages": MESSAGES}]
VERDICTS = ["A", "b", "tie", "", "?", "B"]
UNLABELLED_PAIRS = [{"prompt": f"Say {n}.", "reply_a": "a" * n, "reply_b": "bb"} for n in (1, 2, 3, 4)]
SHORT_REPLIES = "sampling.max_tokens=6"


@pytest.fixture
def stage_project(tmp_path, long_context_model):
    return StageProject(tmp_path, long_context_model)


def first_message(body):
    return body["messages"][0]["content"]


def prefers_the_longer(body):
    a, b = re.findall(r"(?s)<reply-[AB]-\w+>\n(.*?)\n</reply", first_message(body))
    if len(a) == len(b):
        return "Verdict: tie"
    return "Verdict: A" if len(a) > len(b) else "Verdict: B"


def judge_at(server):
    return [f"judge.url={server.url}", "judge.model=big"]


@pytest.fixture
async def filled_sheet(stage_project):
    """The path of a sheet of sampled pairs, with `VERDICTS` filled in."""
    stage_project.write(PROMPTS)
    await stage_project.make("feedback", SHORT_REPLIES)
    path = stage_project.folder / "feedback/sheet.csv"
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    filled_rows = [[*row[:3], verdict] for row, verdict in zip(rows, VERDICTS, strict=True)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *filled_rows])
    return path


def test_filled_sheet_reads_back_as_rankings_of_the_sampled_replies(stage_project, filled_sheet):
    data = open_data(str(filled_sheet), "data")
    rows = [normalize_row(data.row(index)) for index in (0, 1, 2, 5)]
    rankings = [preferences.ranking(row) for row in rows]

    assert [tuple(ranking.ranks) for ranking in rankings] == [(0, 1), (1, 0), (0, 0), (1, 0)]
    assert rankings[0].prompt[0]["content"] == "=0+1"
    assert rankings[3].prompt == MESSAGES
    sampled_pairs = [line["result"] for line in stage_project.lines("feedback/journal.jsonl")]
    for ranking in rankings:
        assert [reply[0]["content"] for reply in ranking.replies] in sampled_pairs


async def test_dpo_trains_on_a_sheets_rows_that_have_a_verdict(stage_project, filled_sheet, caplog):
    lines = await stage_project.run("dpo", f"data={filled_sheet}")
    assert lines[0]["rows"] == 4
    assert "no verdict" in caplog.text


async def test_filled_sheet_is_never_overwritten(stage_project, filled_sheet):
    content = filled_sheet.read_bytes()
    await stage_project.make("feedback", SHORT_REPLIES)
    assert filled_sheet.read_bytes() == content
    assert filled_sheet.with_name("sheet-2.csv").exists()


async def test_judge_labels_pairs_that_a_reward_model_trains_on(stage_project):
    stage_project.write(UNLABELLED_PAIRS)
    async with serving(prefers_the_longer) as server:
        await stage_project.make("feedback", *judge_at(server))

    pairs = stage_project.lines("feedback/pairs.jsonl")
    assert [pair["chosen"] for pair in pairs] == ["bb", "aa", "aaa", "aaaa"]
    assert [pair["tie"] for pair in pairs] == [False, True, False, False]
    assert {(pair["labels"], pair["judge"]) for pair in pairs} == {("model-labelled", "big")}
    lines = await stage_project.run("reward-model", f"data={stage_project.folder / 'feedback/pairs.jsonl'}")
    assert lines[0]["rows"] == 4


async def test_judge_is_asked_again_only_where_it_failed(stage_project):
    stage_project.write(UNLABELLED_PAIRS)
    is_failing = True

    def answer(body):
        if is_failing and "Say 4." in first_message(body):
            return web.Response(status=400)
        return prefers_the_longer(body)

    async with serving(answer) as server:
        await stage_project.make("feedback", *judge_at(server))
        assert len(stage_project.lines("feedback/pairs.jsonl")) == 3
        is_failing = False
        server.bodies.clear()
        await stage_project.make("feedback", *judge_at(server), "judge.concurrency=1")

    assert len(server.bodies) == 2  # The one pair is judged in both orders.
    assert [pair["chosen"] for pair in stage_project.lines("feedback/pairs.jsonl")] == ["bb", "aa", "aaa", "aaaa"]
    assert not (stage_project.folder / "feedback/set-aside").exists()


async def test_edited_output_is_set_aside_and_written_again_without_the_judge(stage_project):
    stage_project.write(UNLABELLED_PAIRS)
    async with serving(prefers_the_longer) as server:
        await stage_project.make("feedback", *judge_at(server))
        pairs = stage_project.lines("feedback/pairs.jsonl")
        stage_project.write(["edited"], "feedback/pairs.jsonl")
        server.bodies.clear()
        await stage_project.make("feedback", *judge_at(server))

    assert (stage_project.folder / "feedback/set-aside/pairs.jsonl").read_text() == "edited\n"
    assert stage_project.lines("feedback/pairs.jsonl") == pairs
    assert server.bodies == []


async def test_pairs_are_sampled_from_the_adapter_and_judged_by_the_base_model(stage_project):
    async def chosen_replies(adapter):
        await stage_project.make("feedback", SHORT_REPLIES, "judge.model=base", f"adapter={adapter}")
        return {pair["chosen"] for pair in stage_project.lines("feedback/pairs.jsonl")}

    stage_project.write(CHATS[:3])
    await stage_project.run("sft", "steps=2")
    from_base = await chosen_replies("")
    from_adapter = await chosen_replies(stage_project.folder / "sft")
    assert len(from_base) == 3
    assert from_base.isdisjoint(from_adapter)


async def test_comments_become_ratings_that_a_reward_model_trains_on(stage_project):
    def rate(body):
        return "Score: 5" if "Lovely" in first_message(body) else "Score: 2"

    comments = ["Awful", "Lovely", "Awful", "Lovely"]
    stage_project.write(chat | {"comment": comment} for chat, comment in zip(CHATS, comments, strict=False))
    async with serving(rate) as server:
        await stage_project.make("feedback", f"judge.url={server.url}")

    assert [row["rating"] for row in stage_project.lines("feedback/ratings.jsonl")] == [0.25, 1, 0.25, 1]
    lines = await stage_project.run("reward-model", f"data={stage_project.folder / 'feedback/ratings.jsonl'}")
    assert lines[0]["loss"] == pytest.approx(1)
    assert lines[0]["error"] == pytest.approx(0.375)


def appends_a_plus(body):
    """Answers as a critic that finds every reply too rude, and revises it by adding "+"."""
    contents = [message["content"] for message in body["messages"]]
    is_asked_to_revise = contents[-2] == "Too rude." and "again" in contents[-1]
    if not is_asked_to_revise:
        return "Too rude."
    reply = contents[-4]
    return f"{reply}+"


async def revise_twice(stage_project, critic):
    """Runs `constitutional` on `PROMPTS`, with two principles and two rounds."""
    stage_project.write(PROMPTS)
    principles = stage_project.folder / "principles.md"
    principles.write_text("# Ours\n\n- Be kind,\n  always.\n- Be brief.\n")
    settings = (SHORT_REPLIES, f"principles={principles}", f"critic.url={critic.url}", "rounds=2")
    await stage_project.make("constitutional", *settings)


async def test_constitutional_revises_each_reply_by_each_principle(stage_project):
    async with serving(appends_a_plus) as critic:
        await revise_twice(stage_project, critic)

    pairs = stage_project.lines("constitutional/pairs.jsonl")
    critiques = stage_project.lines("constitutional/critiques.jsonl")
    for pair, critique in zip(pairs, critiques, strict=True):
        assert pair["chosen"] == pair["rejected"] + "++"
        assert pair["labels"] == "model-labelled"
        assert {revision["principle"] for revision in critique["revisions"]} == {"Be kind, always.", "Be brief."}


async def test_constitutional_writes_what_sft_and_dpo_read_and_a_rerun_asks_nothing_again(stage_project):
    async with serving(appends_a_plus) as critic:
        await revise_twice(stage_project, critic)
        await revise_twice(stage_project, critic)

    assert len(critic.bodies) == len(PROMPTS) * 2 * 2  # Each of two rounds has a critique and a revision.
    for stage, name in (("sft", "sft.jsonl"), ("dpo", "pairs.jsonl")):
        plan = await stage_project.plan(stage, f"data={stage_project.folder / 'constitutional' / name}")
        assert plan.train.count == len(PROMPTS)


async def test_critic_that_refuses_its_key_stops_the_command(stage_project):
    stage_project.write(PROMPTS)
    async with serving(lambda body: web.Response(status=401)) as critic:
        with pytest.raises(UserError, match=r"critic\.secret"):
            await stage_project.make(
                "constitutional", SHORT_REPLIES, "principles=['Be kind.']", f"critic.url={critic.url}"
            )


@pytest.mark.parametrize(
    "text",
    ["One.\r\n\r\nTwo.\r\n", "1. One.\n2) Two.", "Intro.\n\n- One.\n- Two.\n\nThe end.", json.dumps(["One.", "Two."])],
    ids=["paragraphs", "numbers", "bullets", "json"],
)
def test_rl_judge_reads_its_principles_from_a_file(project, text):
    (project.folder / "rules.txt").write_text(text)
    judge_table = '[env.letters.judge]\nmodel = "base"\nprinciples = "rules.txt"'
    project.config.write_text(project.config.read_text() + judge_table)
    judge = project.load().resolved()["env"]["letters"]["judge"]
    assert judge["principles"] == ["One.", "Two."]
