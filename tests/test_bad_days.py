"""Ordinary trouble ends no run, loses no row, and overwrites no work."""

import asyncio
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from asyncrl.cli.status import of_folder
from asyncrl.learner import sampler, scheduler
from asyncrl.rollout.worker import run_worker
from asyncrl.runtime.errors import UserError
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger_thread import LedgerThread
from benchmarks import handover
from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.proxy import FaultyProxy
from benchmarks.harness.runs import until, wait_until
from benchmarks.harness.scraping import free_port, scrape
from tests import commands
from tests.stage_project import CHATS

ONE_EPOCH = "steps=", "epochs=1"
NEEDS_A_SERVICE = """
import pathlib
async def reward(completion, problem):
    if pathlib.Path(__file__).with_name("outage").exists() or problem.get("is_bad"):
        raise ConnectionRefusedError(111, "Connection refused")
    return sum(map(ord, completion)) % 7
"""


def numbered_rows(count, **fields_of_seventh):
    return [{"prompt": f"Say {n}.", "n": n} | (fields_of_seventh if n == 7 else {}) for n in range(count)]


def failed_rows(project, count):
    """Returns the rows that failed, and checks that each row has exactly one fate."""
    rollouts = project.rollouts()
    assert sorted(rollout["problem"]["n"] for rollout in rollouts) == list(range(count))
    return [rollout["problem"]["n"] for rollout in rollouts if rollout["fate"] == "failed"]


# Outages


async def test_outage_is_reported_and_waited_out_even_across_a_restart_and_fails_no_row(project):
    project.write_code(NEEDS_A_SERVICE)
    project.write_rows(numbered_rows(100))
    port = free_port()
    settings = *ONE_EPOCH, "learner.max_failures=3", "learner.health_timeout=1", f"learner.metrics_port={port}"
    async with project.learner(*settings) as learner:
        learner.add_worker()
        await until(project.metrics)
        (project.folder / "outage").touch()
        await until(lambda: of_folder(project.run).outages)
        await asyncio.sleep(2)
        (trouble,) = of_folder(project.run).troubles
        assert "env.letters is down" in trouble
        assert (await asyncio.to_thread(scrape, port))["env_down letters"] == 1

    async with project.learner(*settings) as learner:
        learner.add_worker()
        await until(lambda: of_folder(project.run).outages)
        (project.folder / "outage").unlink()
        await learner.finished
    assert failed_rows(project, 100) == []


async def test_row_that_always_fails_is_no_outage_and_fails_alone(project, caplog):
    project.write_code(NEEDS_A_SERVICE)
    project.write_rows(numbered_rows(20, is_bad=True))
    await project.train(*ONE_EPOCH)
    assert failed_rows(project, 20) == [7]
    assert "is paused" not in caplog.text


async def test_reward_that_has_never_worked_stops_the_run_and_costs_no_row(project):
    project.write_code(NEEDS_A_SERVICE)
    (project.folder / "outage").touch()
    with pytest.raises(UserError, match="Connection refused"):
        await project.train(*ONE_EPOCH)
    (project.folder / "outage").unlink()
    await project.train(*ONE_EPOCH)
    assert failed_rows(project, 20) == []


# Workers


@pytest.mark.system
def test_row_that_segfaults_an_async_reward_fails_alone(project):
    project.write_code(
        "import asyncio, ctypes\nasync def reward(completion, problem):\n"
        "    await asyncio.sleep(0.1 if problem['n'] == 7 else 0.5)\n"
        "    return ctypes.string_at(0) if problem['n'] == 7 else len(set(completion))"
    )
    project.write_rows(numbered_rows(24))
    with local_cluster(project, *ONE_EPOCH, "groups_per_step=8") as cluster:
        learner = cluster.start_learner()
        for _ in range(8):
            worker = cluster.start_worker()
            wait_until(lambda worker=worker: not (worker.is_alive() and learner.is_alive()))
            if worker.exitcode != -signal.SIGSEGV:
                break
        assert commands.exit_status(learner) == 0
    assert failed_rows(project, 24) == [7]


@pytest.mark.system
def test_killed_workers_leases_go_to_another_without_waiting_for_the_lease_timeout(project):
    assert handover.seconds_to_hand_over(project) < project.load().learner.lease_timeout


async def test_worker_connects_again_after_an_http_error_page(project):
    async with project.learner() as learner:
        proxy = FaultyProxy(int(learner.address.result().rpartition(":")[2]))
        proxy.error_pages_due = 2
        async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server, asyncio.timeout(60):
            address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            await run_worker(address, learner.key, [], learner.stop)
        await learner.finished
    assert len(project.metrics()) == 3


# Work that must not be overwritten


async def test_stage_that_has_lost_its_checkpoints_keeps_its_adapter(stage_project):
    settings = f"data={stage_project.write(CHATS)}", "steps=3"
    await stage_project.run("sft", *settings)
    weights = stage_project.weights("sft")
    shutil.rmtree(stage_project.folder / "sft" / "checkpoints")
    (stage_project.folder / "sft" / "status.json").unlink()
    with pytest.raises(UserError, match="lost its checkpoint"):
        await stage_project.run("sft", *settings)
    assert stage_project.weights("sft") == weights


async def test_stage_that_falls_back_to_an_older_checkpoint_sets_its_adapter_aside(stage_project):
    settings = f"data={stage_project.write(CHATS)}", "steps=4", "learner.checkpoint_every=2", "keep.every=2"
    await stage_project.run("sft", *settings)
    weights = stage_project.weights("sft")
    max((stage_project.folder / "sft" / "checkpoints").iterdir()).unlink()
    await stage_project.run("sft", *settings, "optimizer.learning_rate=0.001")
    assert stage_project.weights("sft/set-aside") == weights != stage_project.weights("sft")


async def test_replay_does_not_put_older_weights_into_adapter(project, monkeypatch):
    await project.train("steps=4")
    shutil.rmtree(project.run / "checkpoints")
    written = []
    writer = "asyncrl.session.checkpoint_writer.write_checksummed_peft_folder"
    monkeypatch.setattr(writer, lambda *given: written.append(given[1]))
    await project.train("steps=4")
    assert [adapter.data for adapter in written] == [project.weights()]


async def test_finished_run_keeps_the_config_that_trained_it(project, stage_project):
    data = f"data={stage_project.write(CHATS)}"
    await project.train()
    await stage_project.run("sft", data)
    files = [project.run / "config.toml", stage_project.folder / "sft" / "config.toml"]
    configs = [file.read_text() for file in files]

    await project.train("optimizer.learning_rate=0.001")
    await stage_project.run("sft", data, "optimizer.learning_rate=0.001")
    assert [file.read_text() for file in files] == configs
    assert not any(file.with_name("changes.jsonl").exists() for file in files)


def test_deleting_the_lock_file_admits_no_second_learner(tmp_path):
    with RunFolder(tmp_path).claim():
        (tmp_path / "learner.lock").unlink()
        assert RunFolder(tmp_path).is_claimed()
        with pytest.raises(UserError, match="is running in"), RunFolder(tmp_path).claim():
            pass


# Things that hang


async def test_hung_held_out_problem_holds_up_neither_metrics_nor_later_evaluations(project, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHORTEST_OVERDUE_SECONDS", 0.5)
    project.write_code(
        "import asyncio\nasync def reward(completion, problem):\n"
        "    await asyncio.sleep(1e6 if problem['n'] == -3 else 0.1)\n    return len(set(completion))"
    )
    async with project.learner("steps=", project.with_eval, "eval.every=10") as learner:
        learner.add_worker()
        await until(lambda: of_folder(project.run).open_evaluations)
        await until(lambda: len([line for line in project.metrics() if "eval_reward" in line]) >= 2)
    first = project.metrics()[0]
    assert (first["step"], first["eval_problems"], first["eval_failed"]) == (0, 4, 1)


@pytest.mark.system
def test_sigterm_in_a_long_step_abandons_it_says_so_and_exits_with_zero(project):
    script = project.folder / "slow.py"
    script.write_text(
        "import pathlib, time\nfrom asyncrl.cli import app\nfrom asyncrl.cli.commands import learner\n"
        "from asyncrl.learner import loop\nlearner.STOP_SECONDS = 3\n"
        "loop.update = lambda *_: (pathlib.Path('in a step').touch(), time.sleep(100))\napp.main()"
    )
    with local_cluster(project) as cluster:
        arguments = [script, "learner", project.config, f"learner.listen={cluster.address}"]
        learner = commands.fork_python(arguments, project.folder, cluster.log, cluster.log)
        cluster.processes.append(learner)
        cluster.start_worker()
        wait_until((project.folder / "in a step").exists)
        learner.terminate()
        assert commands.exit_status(learner) == 0
    assert "abandoned" in cluster.log.read_text()
    assert of_folder(project.run).state == "stopped"
    assert len(asyncio.run(project.train())) == 3


async def test_learners_ledger_waits_for_an_outside_reader_however_long(project):
    await project.train()
    path = project.run / "ledger.sqlite"
    async with LedgerThread.open(path) as ledger:
        (milliseconds,) = await ledger.call(lambda opened: opened._db.execute("PRAGMA busy_timeout").fetchone())
        assert milliseconds > 1000 * 3600 * 24 * 7
        with closing(sqlite3.connect(path)) as reader:
            cursor = reader.execute("SELECT * FROM facts")
            cursor.fetchone()
            writing = asyncio.create_task(ledger.call(lambda opened: opened.set_fact("written", time.time())))
            await asyncio.sleep(0.3)
            assert not writing.done()
            cursor.close()
        await writing


async def test_last_rows_of_followed_data_make_a_short_step(project):
    project.write_rows(numbered_rows(5))
    async with project.learner("steps=", "env.letters.follow=true", "learner.batch_patience=0.5") as learner:
        learner.add_worker()
        await until(lambda: len(project.rollouts()) == 5)


async def test_wait_for_the_ledger_does_not_put_off_the_next_look_for_rows(project, monkeypatch):
    pauses = []
    sleep = asyncio.sleep

    async def noting_sleep(seconds):
        pauses.append(seconds)
        await sleep(0.05)

    async def slow_call(ledger, function, *arguments, **options):
        if getattr(function, "__name__", "") == "_undrawn_by_epoch":
            await sleep(2)
        return await call(ledger, function, *arguments, **options)

    call = LedgerThread.call
    monkeypatch.setattr(LedgerThread, "call", slow_call)
    monkeypatch.setattr(sampler, "asyncio", SimpleNamespace(Lock=asyncio.Lock, sleep=noting_sleep))
    project.write_rows(numbered_rows(2))
    async with project.learner("steps=", "env.letters.follow=true") as learner:
        learner.add_worker()
        project.write_rows(numbered_rows(4))
        await until(lambda: len(project.rollouts()) == 4)
    assert max(pauses) < 20


def test_lag_that_would_put_a_million_problems_in_flight_is_refused(project):
    with pytest.raises(UserError, match="max_lag"):
        project.load("max_lag=1000000")
