"""Checks what `asyncrl status` says of a run."""

import json
import locale
import re
import time

import pytest

from asyncrl.cli.control import control_folder, make_command
from asyncrl.cli.status import of_folder, of_learner
from asyncrl.learner import loop
from asyncrl.monitoring.status import Status, WorkerStatus
from asyncrl.protocol.keys import WorkerKey, issue_key, revoke_key
from asyncrl.runtime.errors import UserError
from asyncrl.store.folder import RunFolder
from asyncrl.store.status import last_reported, write_status
from benchmarks.harness.runs import until
from tests.commands import run
from tests.envs.scripted import env_keys

QUICK_REWARD = "async def reward(completion): return len(completion)"
SLOW_REWARD = "import asyncio\nasync def reward(completion): return await asyncio.sleep(0.3, len(completion))"


def slow_down_the_learner(monkeypatch):
    update = loop.update

    def slow_update(*arguments):
        time.sleep(0.6)
        return update(*arguments)

    monkeypatch.setattr(loop, "update", slow_update)


@pytest.mark.parametrize(
    ("bottleneck", "reward_code", "overrides"),
    [
        ("workers", SLOW_REWARD, ["env.letters.concurrency=1"]),
        ("workers", SLOW_REWARD, env_keys("kind=judged", "judge.function=reward.py:reward", "judge.concurrency=1")),
        ("max_lag", SLOW_REWARD, ["max_lag=0"]),
        ("learner", QUICK_REWARD, []),
        ("data", QUICK_REWARD, ["env.letters.follow=true"]),
    ],
    ids=["slow-reward", "slow-judge", "max_lag", "learner", "data"],
)
async def test_status_names_the_bottleneck(project, monkeypatch, bottleneck, reward_code, overrides):
    if bottleneck == "learner":
        slow_down_the_learner(monkeypatch)
    monkeypatch.chdir(project.folder)
    project.write_code(reward_code)
    project.write_rows([{"prompt": f"Say {n}."} for n in range(8)])
    async with project.learner("steps=", "sampling.max_tokens=1", *overrides) as learner:
        learner.add_worker()
        await until(lambda: len(project.metrics()) >= 4 and of_folder(project.run).bottleneck == bottleneck)
        status = await of_learner(learner.address.result(), learner.key)

    assert status.state == "running"
    assert status.bottleneck == bottleneck
    assert len(status.workers) == 1
    needs_workers = bottleneck == "workers"
    assert (status.workers_wanted > 1) == needs_workers
    assert ("Add workers" in status.advice) == needs_workers


async def test_paused_run_asks_for_one_worker_however_short_of_them_it_was(project):
    project.write_code(SLOW_REWARD)
    async with project.learner("steps=", "sampling.max_tokens=1", "env.letters.concurrency=1") as learner:
        learner.add_worker()
        await until(lambda: len(project.metrics()) >= 2 and of_folder(project.run).workers_wanted > 1)
        await control_folder(project.run, make_command(["pause"]), timeout=60)
        status = await of_learner(learner.address.result(), learner.key)

    assert status.state == "paused"
    assert status.workers_wanted == 1


async def test_run_that_was_stopped_early_is_shown_as_stopped(project):
    async with project.learner("steps=", "env.letters.follow=true") as learner:
        learner.add_worker()
        await until(project.metrics)
    assert of_folder(project.run).state == "stopped"


@pytest.mark.system
async def test_status_command_reports_a_finished_run(project):
    lines = await project.train(project.with_eval)

    status = json.loads(run("status", "run", "--json", cwd=project.folder).stdout)
    assert status["state"] == "finished"
    assert status["step"] == 3
    assert status["eval_reward"] == lines[-1]["eval_reward"]
    assert sum(status["fates"].values()) == 6
    assert status["checkpoint_step"] == 3

    text = run("status", "run", cwd=project.folder).stdout
    assert re.search(r"step 3 of 3.*The bottleneck was", text, re.DOTALL)


async def test_run_whose_status_says_running_without_a_learner_is_shown_as_killed(project):
    await project.train()
    file = project.run / "status.json"
    left_by_a_kill = json.loads(file.read_text()) | {"state": "running", "time": time.time()}
    file.write_text(json.dumps(left_by_a_kill))
    assert of_folder(project.run).state == "killed"


async def test_run_that_refills_without_end_asks_for_no_more_workers(project):
    project.write_code("async def reward(completion): return 0")
    async with project.learner("refill=true") as learner:
        learner.add_worker()
        await until(lambda: (project.run / "status.json").exists() and of_folder(project.run).bottleneck == "data")
        status = of_folder(project.run)
    assert status.workers_wanted == 1
    assert "no group has signal" in status.advice


def test_groups_that_do_not_come_back_are_not_blamed_on_max_lag():
    status = Status(state="running", time=0, step=9, step_seconds=5, bottleneck="max_lag", seconds_without_group=90)
    assert "No group has come back for 1m30s" in status.advice


@pytest.mark.parametrize(
    ("leases", "silent_seconds", "advice"),
    [(3, 20, "lost holds"), (0, 20, "Raise max_lag"), (3, 1, "Raise max_lag")],
)
def test_worker_is_blamed_instead_of_max_lag_only_if_it_is_silent_and_holds_problems(leases, silent_seconds, advice):
    worker = WorkerStatus(name="lost", ready=True, leases=leases, version=1, full=0, silent_seconds=silent_seconds)
    status = Status(state="running", time=0, step=9, bottleneck="max_lag", workers=[worker])
    assert advice in status.advice


async def test_status_is_only_for_key_holders(project):
    async with project.learner() as learner:
        address = learner.address.result()
        key = WorkerKey.read(issue_key(project.run, "old"))
        status = await of_learner(address, key)
        assert status.workers == []

        revoke_key(project.run, "old")
        with pytest.raises(UserError, match="refused this key"):
            await of_learner(address, key)


def test_status_with_text_that_the_locale_lacks_is_read_back(tmp_path):
    folder = RunFolder(tmp_path)
    status = Status(state="running", time=0, step=0, fault="the café is closed.")
    usual_locale = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C")
    try:
        write_status(folder, status)
    finally:
        locale.setlocale(locale.LC_CTYPE, usual_locale)
    assert last_reported(folder) == status
