"""Tests whole runs that start in a folder that is not empty."""

import shutil
from collections import Counter

import pytest

from asyncrl.protocol.keys import issue_key, revoke_key
from asyncrl.runtime.errors import UserError
from asyncrl.store.ledger import Ledger
from benchmarks.harness.runs import read_jsonl, until


@pytest.mark.parametrize("kept_checkpoints", [0, 1])
async def test_steps_after_the_last_checkpoint_are_redone_bit_for_bit_from_their_record(project, kept_checkpoints):
    settings = ["steps=5", "learner.checkpoint_every=2", "loss.kl_coef=0.1"]
    lines = await project.train(*settings)
    weights = project.weights()
    rollouts = project.rollouts()
    for checkpoint in sorted((project.run / "checkpoints").iterdir())[kept_checkpoints:]:
        checkpoint.unlink()
    shutil.rmtree(project.run / "adapter")

    redone = await project.train(*settings, "optimizer.learning_rate=1", workers=0)

    assert project.weights() == weights
    assert project.rollouts() == rollouts
    for metric in ("step", "loss", "kl", "reward", "lag"):
        assert [line[metric] for line in redone] == [line[metric] for line in lines]
    assert redone[-1]["version"] > lines[-1]["version"]


async def test_finished_run_trains_on_when_given_more_steps(project):
    first = await project.train(project.with_eval)
    assert await project.train(project.with_eval) == first

    lines = await project.train(project.with_eval, "steps=10")

    assert lines[:4] == first
    assert [line["step"] for line in lines if "eval_reward" in line] == [0, 3, 10]
    assert sorted(rollout["problem"]["n"] for rollout in project.rollouts()) == list(range(20))
    elapsed = [line["elapsed"] for line in lines]
    assert elapsed == sorted(elapsed)


async def test_evaluation_that_was_cut_short_is_finished_on_its_own_weights(project):
    project.write_code("""
import asyncio, pathlib
async def reward(completion, problem):
    while problem["n"] < 0 and pathlib.Path(__file__).with_name("hold").exists():
        await asyncio.sleep(0.05)
    return sum(map(ord, completion))
""")
    undisturbed = await project.train(project.with_eval, "steps=1")
    shutil.rmtree(project.run)
    (project.folder / "hold").touch()
    async with project.learner(project.with_eval) as learner:
        learner.add_worker()
        await until(lambda: len(project.rollouts()) == 6)
    (project.folder / "hold").unlink()

    lines = await project.train(project.with_eval)

    assert lines[0]["eval_reward"] == undisturbed[0]["eval_reward"]
    assert lines[0]["eval_reward"] != lines[3]["eval_reward"]


async def test_evaluation_that_has_lost_its_weights_is_given_up_with_a_warning(project, caplog):
    await project.train(project.with_eval, "steps=1")
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        ledger.set_evaluation(0, None)

    lines = await project.train(project.with_eval, "steps=2")

    assert [line["step"] for line in lines if "eval_reward" in line] == [1, 2]
    assert str(project.run / "evaluating") in caplog.text


@pytest.mark.parametrize(("setting", "value"), [("lora.rank", 8), ("seed", 1)])
async def test_resume_refuses_what_the_stored_run_depends_on_and_changes_nothing(project, setting, value):
    await project.train("steps=1")
    config = (project.run / "config.toml").read_text()
    with pytest.raises(UserError, match=f"began with {setting}"):
        await project.train(f"{setting}={value}")
    assert (project.run / "config.toml").read_text() == config


async def test_resume_with_another_mix_is_recorded_once_and_obeyed(project, caplog):
    caplog.set_level("INFO")
    await project.train()
    other = [f"env.other.kind={project.folder}/reward.py:reward", f"env.other.data={project.folder}/train.jsonl"]
    for _ in range(2):
        await project.train("steps=7", "env.letters.weight=3", *other)

    (change,) = read_jsonl(project.run / "changes.jsonl")
    assert change["after_step"] == 3
    assert change["settings"]["steps"] == [3, 7]
    assert change["settings"]["env.letters.weight"] == [1, 3]
    for text in ("from step 4", "env.other added", "env.letters.weight from 1.0 to 3.0", "steps from 3 to 7"):
        assert text in caplog.text
    assert Counter(rollout["env"] for rollout in project.rollouts()[6:]) == {"letters": 6, "other": 2}


async def test_second_learner_cannot_take_the_same_folder(project):
    async with project.learner():
        with pytest.raises(UserError, match="is running in"):
            await project.train()


async def test_folder_that_holds_other_things_is_not_overwritten(project):
    with pytest.raises(UserError, match=r"holds config\.toml"):
        await project.train(f"run_dir={project.folder}")


async def test_first_start_that_was_cut_short_while_making_keys_still_admits_a_worker(project):
    issue_key(project.run)
    revoke_key(project.run, "worker")
    assert await project.train("steps=1")
