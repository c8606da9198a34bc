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

PROMPTS = [{"prompt": f"={n}+1"} for n in range(5)] + [
    {"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]}
]
SHORT = "sampling.max_tokens=6"


@pytest.fixture
def stage_project(tmp_path, long_context_model):
    return StageProject(tmp_path, long_context_model)


def prefers_the_longer(body):
    a, b = re.findall(r"(?s)<reply-[AB]-\w+>\n(.*?)\n</reply", body["messages"][0]["content"])
    return "Verdict: " + ("A" if len(a) > len(b) else "B" if len(b) > len(a) else "tie")


async def test_sheet_is_filled_in_read_back_and_never_written_over(stage_project, caplog):
    stage_project.write(PROMPTS)
    await stage_project.make("feedback", SHORT)
    with (path := stage_project.folder / "feedback/sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [header, *([*row[:3], said] for row, said in zip(rows, ["A", "b", "tie", "", "?", "B"], strict=True))]
        )
    data = open_data(str(path), "data")
    read = [preferences.ranking(normalize_row(data.row(index))) for index in (0, 1, 2, 5)]
    assert [tuple(each.ranks) for each in read] == [(0, 1), (1, 0), (0, 0), (1, 0)]
    assert (read[0].prompt[0]["content"], read[3].prompt) == ("=0+1", PROMPTS[5]["messages"])
    sampled = [line["result"] for line in stage_project.lines("feedback/journal.jsonl")]
    assert all([reply[0]["content"] for reply in each.replies] in sampled for each in read)
    assert (await stage_project.run("dpo", f"data={path}"))[0]["rows"] == 4
    assert "no verdict" in caplog.text
    filled = path.read_bytes()
    await stage_project.make("feedback", SHORT)
    assert (path.read_bytes(), path.with_name("sheet-2.csv").exists()) == (filled, True)


async def test_judge_labels_pairs_and_is_asked_again_only_where_it_failed(stage_project):
    stage_project.write({"prompt": f"Say {n}.", "reply_a": "a" * n, "reply_b": "bb"} for n in (1, 2, 3, 4))
    is_down = True

    def answer(body):
        return (
            web.Response(status=400)
            if is_down and "Say 4." in body["messages"][0]["content"]
            else prefers_the_longer(body)
        )

    async with serving(answer) as server:
        await stage_project.make("feedback", judge := f"judge.url={server.url}", "judge.model=big")
        assert len(stage_project.lines("feedback/pairs.jsonl")) == 3
        is_down = server.bodies.clear()
        await stage_project.make("feedback", judge, "judge.model=big", "judge.concurrency=1")
        assert not (aside := stage_project.folder / "feedback/set-aside").exists()
        stage_project.write(["edited"], "feedback/pairs.jsonl")
        await stage_project.make("feedback", judge, "judge.model=big")
    assert (aside / "pairs.jsonl").read_text() == "edited\n"
    pairs = stage_project.lines("feedback/pairs.jsonl")
    assert len(server.bodies) == 2
    assert [(row["chosen"], row["tie"]) for row in pairs] == [
        ("bb", False),
        ("aa", True),
        ("aaa", False),
        ("aaaa", False),
    ]
    assert {(row["labels"], row["judge"]) for row in pairs} == {("model-labelled", "big")}
    assert (await stage_project.run("reward-model", f"data={stage_project.folder / 'feedback/pairs.jsonl'}"))[0][
        "rows"
    ] == 4


async def test_pairs_are_sampled_from_the_adapter_and_judged_by_the_base_model(stage_project):
    stage_project.write(CHATS[:3])
    await stage_project.run("sft", "steps=2")
    found = []
    for start in ("", stage_project.folder / "sft"):
        await stage_project.make("feedback", SHORT, "judge.model=base", f"adapter={start}")
        found.append({row["chosen"] for row in stage_project.lines("feedback/pairs.jsonl")})
    assert (len(found[0]), found[0] & found[1]) == (3, set())


async def test_comments_become_ratings_that_a_reward_model_trains_on(stage_project):
    stage_project.write(row | {"comment": "Lovely" if n % 2 else "Awful"} for n, row in enumerate(CHATS[:4]))
    async with serving(lambda body: "Score: 5" if "Lovely" in body["messages"][0]["content"] else "Score: 2") as server:
        await stage_project.make("feedback", f"judge.url={server.url}")
    assert [row["rating"] for row in stage_project.lines("feedback/ratings.jsonl")] == [0.25, 1, 0.25, 1]
    lines = await stage_project.run("reward-model", f"data={stage_project.folder / 'feedback/ratings.jsonl'}")
    assert (lines[0]["loss"], lines[0]["error"]) == pytest.approx((1, 0.375))


async def test_constitutional_writes_what_sft_and_dpo_read(stage_project):
    stage_project.write(PROMPTS)
    (file := stage_project.folder / "principles.md").write_text("# Ours\n\n- Be kind,\n  always.\n- Be brief.\n")

    def critic(body):
        *_, said, asked = (message["content"] for message in body["messages"])
        return f"{body['messages'][-4]['content']}+" if said == "Too rude." and "again" in asked else "Too rude."

    async with serving(critic) as server:
        for _ in ("run", "resume"):
            await stage_project.make(
                "constitutional", SHORT, f"principles={file}", f"critic.url={server.url}", "rounds=2"
            )
    assert len(server.bodies) == 6 * 2 * 2
    for pair, trail in zip(
        *map(stage_project.lines, ("constitutional/pairs.jsonl", "constitutional/critiques.jsonl")), strict=True
    ):
        assert (pair["chosen"], pair["labels"]) == (pair["rejected"] + "++", "model-labelled")
        assert {each["principle"] for each in trail["revisions"]} == {"Be kind, always.", "Be brief."}
    for stage, name in (("sft", "sft"), ("dpo", "pairs")):
        assert (
            await stage_project.plan(stage, f"data={stage_project.folder}/constitutional/{name}.jsonl")
        ).train.count == 6


async def test_critic_that_refuses_its_key_stops_the_command(stage_project):
    stage_project.write(PROMPTS)
    async with serving(lambda body: web.Response(status=401)) as server:
        with pytest.raises(UserError, match=r"Check critic\.secret"):
            await stage_project.make("constitutional", SHORT, "principles=['Be kind.']", f"critic.url={server.url}")


@pytest.mark.parametrize(
    "text",
    ["One.\r\n\r\nTwo.\r\n", "1. One.\n2) Two.", "Intro.\n\n- One.\n- Two.\n\nThe end.", json.dumps(["One.", "Two."])],
)
def test_file_of_principles_drives_a_judge_in_rl(project, text):
    (project.folder / "rules.txt").write_text(text)
    project.config.write_text(
        project.config.read_text() + '[env.letters.judge]\nmodel = "base"\nprinciples = "rules.txt"'
    )
    assert project.load().resolved()["env"]["letters"]["judge"]["principles"] == ["One.", "Two."]
