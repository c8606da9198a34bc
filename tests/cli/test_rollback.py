import asyncio

import pytest

from asyncrl.cli.rollback import list_checkpoints, roll_back
from asyncrl.runtime.errors import UserError
from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from benchmarks.harness.audit import audit, replay
from benchmarks.harness.runs import read_jsonl, until

CHECKPOINTS = ("learner.checkpoint_every=2", 'keep.checkpoints="all"')
ONE_EPOCH_IN_ORDER = ("steps=", "epochs=1", "env.letters.shuffle=false")
# This holds back the problems after step 7 until a file named "go" exists.
STALLING_REWARD = """
import asyncio, pathlib

async def reward(completion, problem):
    while problem["n"] >= 14 and not pathlib.Path(__file__).with_name("go").exists():
        await asyncio.sleep(0.05)
    return sum(map(ord, completion))
"""


@pytest.fixture
async def seven_steps(project):
    """A stopped run with checkpoints of steps 2, 4, 6 and 7. The fixture's value is its lines of metrics."""
    return await project.train("steps=7", *CHECKPOINTS, project.with_eval, "eval.every=1")


@pytest.mark.usefixtures("seven_steps")
def test_step_without_a_checkpoint_is_refused_with_the_choices(project):
    with pytest.raises(UserError, match="2, 4, 6, 7"):
        roll_back(project.run, 3)


@pytest.mark.usefixtures("seven_steps")
def test_later_checkpoints_are_set_aside_and_no_longer_listed(project, capsys):
    weights = project.weights()
    roll_back(project.run, 2)
    assert (project.run / "set-aside/step-7/adapter/adapter_model.safetensors").read_bytes() == weights

    capsys.readouterr()
    list_checkpoints(project.run)
    *checkpoints, _ = capsys.readouterr().out.splitlines()
    assert [line[:6] for line in checkpoints] == ["step 2"]


@pytest.mark.usefixtures("seven_steps")
def test_damaged_checkpoint_is_named_and_not_offered(project, capsys, caplog):
    [damaged] = (project.run / "checkpoints").glob("step-00000004-*")
    damaged.write_bytes(b"damaged")
    capsys.readouterr()

    list_checkpoints(project.run)

    *checkpoints, _ = capsys.readouterr().out.splitlines()
    assert [line[:6] for line in checkpoints] == ["step 2", "step 6", "step 7"]
    assert damaged.name in caplog.text


@pytest.mark.usefixtures("seven_steps")
def test_second_rollback_to_the_same_step_sets_nothing_more_aside(project):
    roll_back(project.run, 4)
    roll_back(project.run, 4)
    assert [folder.name for folder in (project.run / "set-aside").iterdir()] == ["step-7"]


@pytest.mark.usefixtures("seven_steps")
async def test_rollback_and_the_settings_that_change_after_it_are_recorded(project):
    roll_back(project.run, 2)
    await project.train("steps=7", *CHECKPOINTS, project.with_eval, "eval.every=1", "optimizer.learning_rate=0.001")

    rollback, resume = read_jsonl(project.run / "changes.jsonl")
    assert rollback["after_step"] == 2
    assert rollback["rolled_back_from"] == 7
    assert rollback.get("settings") is None
    assert resume["after_step"] == 2
    assert resume.get("rolled_back_from") is None
    assert resume["settings"] == {"optimizer.learning_rate": [0.01, 0.001]}


async def test_run_is_rolled_back_while_its_worker_stays_and_holds_leases(project, caplog):
    project.write_code(STALLING_REWARD)
    settings = (*ONE_EPOCH_IN_ORDER, *CHECKPOINTS, project.with_eval, "eval.every=1")
    async with asyncio.TaskGroup() as tasks:
        async with project.learner(*settings) as learner:
            tasks.create_task(learner.worker(stop=asyncio.Event()))  # With its own event it outlives this learner.
            await until(lambda: len(project.metrics()) == 8)
            with pytest.raises(UserError, match="Stop it first"):
                roll_back(project.run, 2)
        lines_before = project.metrics()

        roll_back(project.run, 2)

        assert project.metrics() == lines_before[:3]
        assert len(project.rollouts()) == 4
        assert project.weights() == replay(project)
        (project.folder / "go").touch()
        same_address = f"learner.listen={learner.address.result()}"
        async with project.learner(*settings, same_address, "optimizer.learning_rate=0.001") as learner:
            await learner.finished

    audit(project, 20)
    lines_after = project.metrics()[3:]
    assert lines_after[0]["version"] > lines_before[-1]["version"]
    assert {line["learning_rate"] for line in lines_after} == {0.001}
    assert "from before a rollback" in caplog.text


async def test_best_adapter_becomes_the_best_of_the_steps_that_remain(project):
    lines = await project.train("steps=30", "group_size=8", project.with_eval, "eval.every=2", *CHECKPOINTS)
    folder = RunFolder(project.run)
    assert Best(folder).record()["step"] > 4

    roll_back(project.run, 4)

    assert Best(folder).record()["eval_reward"] == max(lines[2]["eval_reward"], lines[4]["eval_reward"])


async def test_run_with_damaged_checkpoints_and_trimmed_groups_resumes_only_after_a_rollback(project):
    settings = ("steps=10", "learner.checkpoint_every=1", "keep.groups_mb=0", "keep.every=3", "keep.checkpoints=2")
    await project.train(*settings)
    _, *later_checkpoints = sorted((project.run / "checkpoints").iterdir())
    for checkpoint in later_checkpoints:
        checkpoint.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"no longer kept.*rollback .* 3"):
        await project.train(*settings)

    roll_back(project.run, 3)

    assert len(await project.train(*settings)) == 10
    assert len({rollout["id"] for rollout in project.rollouts()}) == 20


async def test_run_that_cannot_be_resumed_after_a_rollback_names_its_adapter(project):
    settings = ("steps=10", "learner.checkpoint_every=1", "keep.groups_mb=0", "keep.every=3", "keep.checkpoints=2")
    await project.train(*settings)
    roll_back(project.run, 3)
    [checkpoint] = (project.run / "checkpoints").iterdir()
    checkpoint.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"new run_dir, and adapter=\S+$") as refusal:
        await project.train(*settings)

    advised_setting = str(refusal.value).split()[-1]
    assert advised_setting == f"adapter={project.run / 'adapter'}"
