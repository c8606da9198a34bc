"""Whole runs: a learner and workers in this process, on real sockets."""

import asyncio
import json
import shutil
from collections import Counter
from statistics import fmean

import pytest

from asyncrl.learner import loop
from asyncrl.learner.scheduler import RETRIES
from asyncrl.protocol.keys import issue_key, revoke_key
from asyncrl.runtime.errors import UserError
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.ledger import Ledger
from tests.runs import LETTERS, until, wait_until


async def test_model_learns_and_held_out_problems_are_only_measured(project):
    lines = await project.train("steps=40", "group_size=8", "eval.every=25", project.with_eval, workers=2)
    assert [line["step"] for line in lines] == list(range(41))
    assert fmean(line["reward"] for line in lines[-5:]) > fmean(line["reward"] for line in lines[1:6]) + 0.3
    evaluated = [line for line in lines if "eval_reward" in line]
    assert [(line["step"], line["eval_version"], line["eval_problems"]) for line in evaluated] == [
        (0, 1, 5),
        (25, 26, 5),
        (40, 41, 5),
    ]
    assert evaluated[-1]["eval_reward"] > evaluated[0]["eval_reward"] + 0.3
    assert all(each["problem"]["n"] >= 0 for each in project.rollouts())
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        assert len({entry.worker for entry in ledger.entries()}) == 2


@pytest.mark.parametrize("temperature", [0.6, 1.3])
@pytest.mark.parametrize("max_lag", [0, 2])
async def test_sampler_and_learner_agree_after_real_updates(project, temperature, max_lag):
    settings = f"sampling.temperature={temperature}", f"max_lag={max_lag}", "learner.probe_every=2"
    lines = await project.train("steps=12", *settings)
    gaps = [line["logprob_gap"] for line in lines[3:] if line["logprob_gap"] is not None]
    assert gaps
    assert max(gaps) < 1e-3
    assert (0 < fmean(line["lag"] for line in lines) <= max_lag) if max_lag else {line["lag"] for line in lines} == {0}
    assert all(0 <= line[side] <= 1 for line in lines[1:] for side in ("learner_wait", "rollout_wait") if line[side])
    assert all(len(set(each["text"])) > 1 for each in project.rollouts()[:4])


async def test_every_problem_meets_one_fate_an_epoch_and_bad_ones_are_skipped(project, caplog):
    project.write_code("""
def reward(completion, problem):
    if problem["n"] == 0:
        raise KeyError("mine")
    if problem["n"] == 1:
        raise SystemExit
    return {2: float("nan"), 3: 0.35}.get(problem["n"], sum(map(ord, completion)))
""")
    good = [{"prompt": "Go.", "n": n} for n in range(7)]
    project.write_rows([*good, {"prompt": "x" * 300, "n": 7}, {"n": 8}, "{broken"])
    lines = await project.train("steps=", "epochs=2", "groups_per_step=3")
    found = {each["id"]: each for each in project.rollouts()}
    fates = ["failed"] * 3 + ["no_signal"] + ["trained"] * 3 + ["failed"] * 3
    assert {id: each["fate"] for id, each in found.items()} == {
        f"letters/{epoch}/{index}": fate for epoch in (0, 1) for index, fate in enumerate(fates)
    }
    assert [line["trained"] + line["no_signal"] for line in lines] == [3, 3, 2]
    reasons = {0: 'reward.py", line 4', 1: "SystemExit", 2: "finite", 7: "context", 8: "prompt_field", 9: "JSON"}
    for index, reason in reasons.items():
        assert reason in found[f"letters/0/{index}"]["reason"]
    assert "asyncrl/envs" not in found["letters/0/0"]["reason"]
    assert "train.jsonl line" in caplog.text


async def test_run_in_which_everything_fails_stops_and_loses_no_problem(project):
    project.write_code("def reward(completion): return 1 / 0")
    with pytest.raises(UserError, match=r"(?s)all failed.*ZeroDivisionError"):
        await project.train("steps=", "epochs=1")
    project.write_code("def reward(completion): return sum(map(ord, completion))")
    await project.train("steps=", "epochs=1")
    assert Counter(each["fate"] for each in project.rollouts()) == {"trained": 20}


async def test_environment_that_always_fails_is_not_hidden_by_one_that_works(project):
    project.write_code(LETTERS + "def broken(completion): return 1 / 0")
    settings = f"env.other.kind={project.folder}/reward.py:broken", f"env.other.data={project.folder}/train.jsonl"
    with pytest.raises(UserError, match=r"all failed.*env\.other"):
        await project.train("steps=100", *settings)


async def test_constant_reward_leaves_the_weights_alone_and_warns(project, caplog):
    project.write_code("def reward(completion): return 0.35")
    await project.train("steps=1")
    before = project.weights()
    await project.train("steps=20")
    assert project.weights() == before
    assert "No signal" in caplog.text


async def test_refill_fills_each_step_with_signal_even_on_policy(project):
    project.write_code("def reward(completion, problem): return 0 if problem['n'] % 10 else sum(map(ord, completion))")
    lines = await project.train("steps=2", "max_lag=0", "refill=true")
    assert [line["trained"] for line in lines] == [2, 2]
    assert (
        sum(line["refilled"] for line in lines) == sum(each["fate"] == "no_signal" for each in project.rollouts()) > 0
    )


HANGS = {
    "awaits": ("async def", "await asyncio.Event().wait()", "raise env.letters.timeout"),
    "in a process": ("def", "time.sleep(100)", "raise env.letters.timeout"),
    "ignores its cancellation": ("async def", "await stubborn()", "raise env.letters.timeout"),
    "sleeps on the loop": (
        "async def",
        "time.sleep(100)",
        "env.letters blocked the worker's event loop, at reward.py line 7",
    ),
    "spins on the loop": ("async def", "re.match('(a+)+$', 'a' * 60 + 'b')", "env.letters blocked"),
}


@pytest.mark.parametrize("hang", HANGS)
async def test_environment_that_hangs_is_timed_out_and_named_and_the_run_goes_on(project, hang, monkeypatch):
    define, code, reason = HANGS[hang]
    project.write_code(f"""import asyncio, contextlib, re, time
async def stubborn():
    with contextlib.suppress(BaseException):
        await asyncio.sleep(100)
    await asyncio.sleep(100)
{define} reward(completion, problem):
    return sum(map(ord, completion)) if problem["n"] else {code}
""")
    monkeypatch.setitem(RETRIES, "error", 0)
    project.write_rows([{"prompt": "Go.", "n": n} for n in range(3)])
    limit = "rollout.block_timeout=1" if "loop" in hang else "env.letters.timeout=1.5"
    await project.train(
        "steps=", "epochs=1", "group_size=8", "groups_per_step=1", "max_lag=0", "env.letters.shuffle=false", limit
    )
    assert [each["fate"] for each in project.rollouts()] == ["failed", "trained", "trained"]
    assert reason in project.rollouts()[0]["reason"]


@pytest.mark.parametrize("kept", [0, 1])
async def test_steps_after_the_last_checkpoint_are_redone_bit_for_bit_from_their_record(project, kept):
    settings = "steps=5", "learner.checkpoint_every=2", "loss.kl_coef=0.1"
    lines, weights, rollouts = await project.train(*settings), project.weights(), project.rollouts()
    for checkpoint in sorted((project.run / "checkpoints").iterdir())[kept:]:
        checkpoint.unlink()
    shutil.rmtree(project.run / "adapter")
    again = await project.train(*settings, "optimizer.learning_rate=1", workers=0)
    assert (project.weights(), project.rollouts()) == (weights, rollouts)
    for key in ("step", "loss", "kl", "reward", "lag"):
        assert [line[key] for line in again] == [line[key] for line in lines]
    assert again[-1]["version"] > lines[-1]["version"]


async def test_finished_run_trains_on_when_given_more_steps(project):
    first = await project.train(project.with_eval)
    assert await project.train(project.with_eval) == first
    lines = await project.train(project.with_eval, "steps=10")
    assert lines[:4] == first
    assert [line["step"] for line in lines if "eval_reward" in line] == [0, 3, 10]
    assert sorted(each["problem"]["n"] for each in project.rollouts()) == list(range(20))
    assert [line["elapsed"] for line in lines] == sorted(line["elapsed"] for line in lines)


async def test_evaluation_that_was_cut_short_is_finished_on_its_own_weights(project):
    project.write_code("""
import asyncio, pathlib
async def reward(completion, problem):
    while problem["n"] < 0 and pathlib.Path(__file__).with_name("hold").exists():
        await asyncio.sleep(0.05)
    return sum(map(ord, completion))
""")
    expected = (await project.train(project.with_eval, "steps=1"))[0]["eval_reward"]
    shutil.rmtree(project.run)
    (project.folder / "hold").touch()
    async with project.learner(project.with_eval) as learner:
        learner.add_worker()
        await until(lambda: len(project.rollouts()) == 6)
    (project.folder / "hold").unlink()
    lines = await project.train(project.with_eval)
    assert lines[0]["eval_reward"] == expected != lines[3]["eval_reward"]


async def test_workers_are_served_while_a_step_runs(project, monkeypatch):
    update, events = loop.update, asyncio.get_running_loop()

    def queued():
        with Ledger.open(project.run / "ledger.sqlite") as ledger:
            return sum(entry.stored is not None for entry in ledger.entries())

    def slow_update(*arguments):
        (project.folder / "stepping").touch()
        asyncio.run_coroutine_threadsafe(until(lambda: queued() == 6), events).result()
        return update(*arguments)

    project.write_code("""
import asyncio, pathlib
async def reward(completion, problem):
    while problem["n"] > 1 and not pathlib.Path(__file__).with_name("stepping").exists():
        await asyncio.sleep(0.05)
    return sum(map(ord, completion))
""")
    monkeypatch.setattr(loop, "update", slow_update)
    assert [line["lag"] for line in await project.train("env.letters.shuffle=false")] == [0, 1, 2]


async def test_training_goes_on_while_a_checkpoint_is_written(project, monkeypatch):
    save, saved = Checkpoints.save, []

    def slow_save(self, step, *rest):
        wait_until(lambda: len(project.metrics()) == 6, 30)
        save(self, step, *rest)
        saved.append(step)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    await project.train("steps=6", "learner.checkpoint_every=1")
    assert (saved[-1], len(saved) <= 3) == (6, True)


@pytest.mark.parametrize("change", ["lora.rank=8", "seed=1"])
async def test_resume_refuses_what_the_stored_run_depends_on_and_changes_nothing(project, change):
    await project.train("steps=1")
    config = (project.run / "config.toml").read_text()
    with pytest.raises(UserError, match=f"began with {change.partition('=')[0]}"):
        await project.train(change)
    assert (project.run / "config.toml").read_text() == config


async def test_second_learner_cannot_take_the_same_folder(project):
    async with project.learner():
        with pytest.raises(UserError, match="Another learner"):
            await project.train()


async def test_folder_that_holds_other_things_is_not_overwritten(project):
    with pytest.raises(UserError, match=r"holds config\.toml"):
        await project.train(f"run_dir={project.folder}")


async def test_resume_with_another_mix_is_recorded_once_and_obeyed(project, caplog):
    caplog.set_level("INFO")
    await project.train()
    other = f"env.other.kind={project.folder}/reward.py:reward", f"env.other.data={project.folder}/train.jsonl"
    for _ in range(2):
        await project.train("steps=7", "env.letters.weight=3", *other)
    (change,) = map(json.loads, (project.run / "changes.jsonl").read_text().splitlines())
    assert (change["after_step"], change["settings"]["steps"], change["settings"]["env.letters.weight"]) == (
        3,
        [3, 7],
        [1, 3],
    )
    assert (
        "Changed from step 4 on: env.other added, env.letters.weight from 1.0 to 3.0, steps from 3 to 7." in caplog.text
    )
    assert Counter(each["env"] for each in project.rollouts()[6:]) == {"letters": 6, "other": 2}


async def test_first_start_that_was_cut_short_while_making_keys_still_admits_a_worker(project):
    issue_key(project.run)
    revoke_key(project.run, "worker")
    assert await project.train("steps=1")


async def test_cut_replies_can_be_left_out_of_the_loss(project):
    await project.train("steps=1", "env.letters.truncation=exclude", "sampling.max_tokens=2")
    assert {each["fate"] for each in project.rollouts()} == {"no_signal"}
    assert all(len(set(each["rewards"])) > 1 for each in project.rollouts())


async def test_two_environments_train_together_one_from_a_table_with_a_reward_from_a_package(project, monkeypatch):
    (package := project.folder / "site-packages" / "digit_rewards").mkdir(parents=True)
    (package / "__init__.py").write_text("""
import asyncio
playing = []
async def digits(completion, problem, scale: float):
    playing.append(problem["most"])
    await asyncio.sleep(0.01)
    at_once = len(set(playing))
    playing.remove(problem["most"])
    return {"digits": scale * sum(map(str.isdigit, completion)), "at_once": at_once}
""")
    monkeypatch.syspath_prepend(package.parent)
    (table := project.folder / "digits.csv").write_text("Question;Most\n" + "".join(f"Count.;{n}\n" for n in range(9)))
    own = "kind=digit_rewards:digits", f"data={table}", "weight=3", "scale=0.5", "rewards.at_once=0", "concurrency=1"
    own += "system_prompt=Digits!", "sampling.max_tokens=3"
    lines = await project.train("steps=30", "groups_per_step=4", "group_size=8", *(f"env.digits.{key}" for key in own))
    assert Counter(each["env"] for each in project.rollouts()) == {"digits": 90, "letters": 30}
    rewards = [line["env/digits/reward"] for line in lines if "env/digits/reward" in line]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2
    assert any("env/letters/reward" in line for line in lines)
    assert {line.get("env/digits/metrics/at_once", 1) for line in lines} == {1}
