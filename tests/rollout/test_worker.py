"""A real worker joins a real learner, is refused when it differs, and outlasts the learner's restarts."""

import asyncio
import shutil

import pytest
from typer.testing import CliRunner

from asyncrl.cli.app import app
from asyncrl.engines.embedded import engine
from asyncrl.learner.parity import ParityChecker
from asyncrl.protocol.keys import WorkerKey, issue_key
from asyncrl.protocol.messages import Result
from asyncrl.rollout.link import Link
from asyncrl.rollout.worker import run_worker
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import LETTERS, only_the_cause, until
from benchmarks.harness.tiny import save_model


async def test_worker_with_another_model_is_refused_and_both_sides_say_why(project, tmp_path, caplog):
    caplog.set_level("INFO")
    async with project.learner() as learner:
        with pytest.raises(UserError, match="not the model that the learner trains"), only_the_cause():
            await learner.worker(f"rollout.model_path={save_model(tmp_path / 'other', seed=1)}")
        await until(lambda: "not the model" in caplog.text)


@pytest.mark.parametrize("differing", ["reward.py", "graders/letters.py"])
async def test_worker_with_other_code_is_refused(project, tmp_path_factory, differing):
    project.write_code(
        "def reward(completion):\n    from graders import letters\n    return letters.reward(completion) / 6"
    )
    (project.folder / "graders").mkdir()
    (project.folder / "graders/letters.py").write_text(LETTERS)
    theirs = shutil.copytree(project.folder, tmp_path_factory.mktemp("theirs"), dirs_exist_ok=True)
    (theirs / differing).write_text((theirs / differing).read_text().replace("6", "7"))
    async with project.learner() as learner:
        with pytest.raises(UserError, match=r"env\.letters differs.*Here it is /.*\.py"), only_the_cause():
            await learner.worker(f"rollout.code_dir={theirs}")


async def test_engine_that_ignores_the_temperature_is_refused_before_any_work(project, monkeypatch):
    draw = engine.draw

    def draw_at_temperature_one(logits, rows, generations):
        return draw(logits * generations[0].temperature, rows, generations)

    monkeypatch.setattr(engine, "draw", draw_at_temperature_one)
    async with project.learner() as learner:
        with pytest.raises(UserError, match="logprobs differ"), only_the_cause():
            await learner.worker()
    assert project.rollouts() == []


async def test_engine_that_ignores_the_adapter_is_refused_after_the_first_update(project, monkeypatch):
    monkeypatch.setattr(engine.LoraSwitch, "prepare", lambda self, adapter, spec: engine.LoraWeights())
    monkeypatch.setattr(ParityChecker, "check_parity", lambda *_, **__: None)  # Only the second probe can tell.
    async with project.learner("steps=1000") as learner:
        with pytest.raises(UserError, match="logprobs differ"), only_the_cause():
            await learner.worker()
    assert project.metrics()


async def test_worker_with_another_runs_key_says_so(project):
    foreign_key = WorkerKey.read(issue_key(project.folder))
    async with project.learner() as learner:
        with pytest.raises(UserError, match="key is from another run"), only_the_cause():
            await run_worker(learner.address.result(), foreign_key, ["rollout.patience=2"], asyncio.Event())


async def test_worker_outlasts_a_learners_restart(project):
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        async with project.learner("steps=1000") as learner:
            tasks.create_task(learner.worker(stop=stop))
            await until(lambda: len(project.metrics()) >= 2)
        steps = len(project.metrics()) + 5
        async with project.learner(f"steps={steps}", f"learner.listen={learner.address.result()}") as learner:
            await learner.finished
    assert [line["step"] for line in project.metrics()] == list(range(1, steps + 1))
    assert sum(line["lost"] + line["error"] for line in project.metrics()) == 0


async def test_worker_that_is_told_to_stop_first_delivers_what_is_finished(project, monkeypatch):
    send = Link.send
    lost = set()
    stop = asyncio.Event()

    async def lossy(self, message):
        if isinstance(message, Result) and not stop.is_set():
            lost.add(message.lease.partition("#")[0])
        else:
            await send(self, message)

    monkeypatch.setattr(Link, "send", lossy)
    async with project.learner() as learner:
        worker = asyncio.ensure_future(learner.worker(stop=stop))
        await until(lambda: len(lost) == 6)
        stop.set()
        await worker
        await until(lambda: len(project.metrics()) == 3, 20)
    assert {each["id"] for each in project.rollouts()} == lost


async def test_keys_made_ahead_are_added_and_revoked_while_the_run_goes_on(project):
    keys = project.folder / "keys"

    def keygen(*options):
        assert CliRunner().invoke(app, ["keygen", str(keys), *options]).exit_code == 0

    def worker(name):
        key = WorkerKey.read(keys / name)
        return asyncio.ensure_future(run_worker(learner.address.result(), key, [], learner.stop))

    keygen()
    async with project.learner("steps=", f"learner.key={keys}/learner.key") as learner:
        first = worker("worker.key")
        await until(project.metrics)
        keygen("--worker", "second", "--revoke", "worker")
        with pytest.raises(UserError, match="revoked"), only_the_cause():
            await first
        second = worker("second.key")
        reached = len(project.metrics())
        await until(lambda: len(project.metrics()) > reached + 6)
        learner.stop.set()
        await second
    assert sum(line["lost"] + line["error"] for line in project.metrics()) == 0
    assert list(project.run.glob("*.key")) == []


async def test_worker_waits_out_a_learners_fault_and_sets_up_again_only_for_other_environments(project):
    project.write_code("""
import pathlib
notes = pathlib.Path(__file__).with_name("notes")
def setup():
    notes.write_text(notes.read_text() + "up ")
def teardown():
    notes.write_text(notes.read_text() + "down ")
async def reward(completion):
    assert notes.with_name("mended").exists()
    return sum(map(ord, completion))
""")
    notes = project.folder / "notes"
    notes.touch()
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        with pytest.raises(UserError, match="all failed"):
            async with project.learner("steps=") as learner:
                tasks.create_task(learner.worker(stop=stop))
                await asyncio.Event().wait()
        (project.folder / "mended").touch()
        for change, expected in (("sampling.max_tokens=3", "up "), ("env.letters.timeout=99", "up down up ")):
            async with project.learner("steps=", change, f"learner.listen={learner.address.result()}"):
                goal = len(project.metrics()) + 8
                await until(lambda goal=goal: len(project.metrics()) >= goal)
                assert notes.read_text() == expected
        stop.set()
    assert notes.read_text() == "up down up down "
