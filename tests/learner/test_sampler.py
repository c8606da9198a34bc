"""Live runs whose problems come and go."""

import json
from collections import Counter

import pytest

from asyncrl.learner import sampler
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import until


def lines(*numbers):
    return "".join(json.dumps({"prompt": f"Say {n}.", "n": n}) + "\n" for n in numbers)


async def test_followed_rows_are_each_played_once_across_waits_and_a_restart(project, monkeypatch, capsys):
    def played():
        return sorted(each["problem"]["n"] for each in project.rollouts() if each["fate"] != "failed")

    monkeypatch.setattr(sampler, "FOLLOW_SECONDS", 0.05)
    feed = project.folder / "feed"
    feed.mkdir()
    settings = "steps=", f"env.letters.data={feed}", "env.letters.follow=true", "learner.max_failures=2"
    async with project.learner(*settings) as learner:
        learner.add_worker()
        await until(lambda: "Waiting for new rows" in capsys.readouterr().out)
        (feed / "b.jsonl").write_text(lines(0, 1, 2) + lines(3)[:9])
        await until(project.metrics)
        (feed / "a.jsonl").write_text("{broken\n" * 3 + '{"promt": "Go."}\n' * 3 + lines(4))
        await until(lambda: played() == [0, 1, 2, 4])
    with (feed / "b.jsonl").open("a") as file:
        file.write(lines(3)[9:] + lines(0))
    async with project.learner(*settings) as learner:
        learner.add_worker()
        await until(lambda: len(project.metrics()) == 3)
        (feed / "b.jsonl").unlink()
        (feed / "c.jsonl").write_text(lines(5, 6))
        await until(lambda: len(project.metrics()) == 4)
    assert played() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert Counter(each["fate"] for each in project.rollouts())["failed"] == 6
    with pytest.raises(UserError, match=r"began with env\.letters\.follow = true"):
        await project.train()


async def test_held_out_file_in_the_training_folder_is_refused(project):
    with pytest.raises(UserError, match="overlap"):
        await project.train(f"env.letters.data={project.folder}", project.with_eval)


async def test_solved_problems_are_drawn_less_often_also_after_a_restart(project):
    project.write_code(
        "def reward(completion, problem): return 9 if problem['n'] < 2 else sum(map(ord, completion)) % 7"
    )
    project.write_rows([{"prompt": "Go.", "n": n} for n in range(6)])
    for epochs in (4, 8):
        await project.train(
            "steps=", f"epochs={epochs}", "max_lag=0", "env.letters.solved_at=9", "env.letters.shuffle=false"
        )
    assert [each["id"] for each in project.rollouts() if each["problem"]["n"] == 0] == [
        f"letters/{e}/0" for e in (0, 2, 6)
    ]
    assert Counter(each["problem"]["n"] for each in project.rollouts())[5] == 8
