import asyncio
import json

import pytest

from asyncrl.cli.rollback import list_checkpoints, roll_back
from asyncrl.runtime.errors import UserError
from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from benchmarks.harness.audit import audit, replay
from benchmarks.harness.runs import until

SETTINGS = "steps=", "epochs=1", "learner.checkpoint_every=2", 'keep.checkpoints="all"'
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    while problem["n"] >= 14 and not pathlib.Path(__file__).with_name("go").exists():
        await asyncio.sleep(0.05)
    return sum(map(ord, completion))
"""


async def test_run_is_rolled_back_while_its_worker_stays_and_holds_leases(project, capsys, caplog):
    project.write_code(REWARD)
    settings, stop = (*SETTINGS, "env.letters.shuffle=false", project.with_eval, "eval.every=1"), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        async with project.learner(*settings) as learner:
            tasks.create_task(learner.worker(stop=stop))
            await until(lambda: len(project.metrics()) == 8)
            with pytest.raises(UserError, match="Stop it first"):
                roll_back(project.run, 2)
        lines, weights = project.metrics(), project.weights()
        with pytest.raises(UserError, match="Choose from: 2, 4, 6, 7"):
            roll_back(project.run, 3)
        roll_back(project.run, 2)
        assert (project.metrics(), len(project.rollouts()), project.weights()) == (lines[:3], 4, replay(project))
        assert (project.run / "set-aside/step-7/adapter/adapter_model.safetensors").read_bytes() == weights
        capsys.readouterr()
        list_checkpoints(project.run)
        assert [line[:6] for line in capsys.readouterr().out.splitlines()[:-1]] == ["step 2"]
        (project.folder / "go").touch()
        listen = f"learner.listen={learner.address.result()}"
        async with project.learner(*settings, listen, "optimizer.learning_rate=0.001") as learner:
            await learner.finished
    audit(project, 20)
    again = project.metrics()[3:]
    assert again[0]["version"] > lines[-1]["version"]
    assert {line["learning_rate"] for line in again} == {0.001}
    assert "from before a rollback" in caplog.text
    changes = [json.loads(line) for line in (project.run / "changes.jsonl").read_text().splitlines()]
    assert [(each["after_step"], each.get("rolled_back_from"), each.get("settings")) for each in changes] == [
        (2, 7, None),
        (2, None, {"optimizer.learning_rate": [0.01, 0.001]}),
    ]


async def test_best_adapter_of_a_step_that_is_taken_back_gives_way_to_the_best_earlier_one(project):
    lines = await project.train("steps=30", "group_size=8", project.with_eval, "eval.every=2", *SETTINGS[2:])
    assert Best(RunFolder(project.run)).record()["step"] > 4
    roll_back(project.run, 4)
    assert Best(RunFolder(project.run)).record()["eval_reward"] == max(lines[step]["eval_reward"] for step in (2, 4))
    roll_back(project.run, 4)
    assert [each.name for each in (project.run / "set-aside").iterdir()] == ["step-30"]


async def test_run_whose_recent_checkpoints_are_all_damaged_is_not_resumed_without_its_groups(project):
    settings = "steps=10", "learner.checkpoint_every=1", "keep.groups_mb=0", "keep.every=3", "keep.checkpoints=2"
    await project.train(*settings)
    for checkpoint in sorted((project.run / "checkpoints").iterdir())[1:]:
        checkpoint.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"no longer kept.*rollback .* 3"):
        await project.train(*settings)
    roll_back(project.run, 3)
    assert len(await project.train(*settings)) == 10
    assert len({each["id"] for each in project.rollouts()}) == 20
