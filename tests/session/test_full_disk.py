"""A full disk is waited out, by RL and by the stages alike."""

import errno

from asyncrl.store.ledger import Ledger
from tests.stage_project import CHATS


def fail_once(monkeypatch, method, at_call):
    """Makes a method of the ledger find the disk full, once."""
    original = getattr(Ledger, method)
    calls = []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == at_call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    monkeypatch.setattr(Ledger, method, failing)


async def test_learner_waits_out_a_disk_that_fills_as_it_publishes(project, monkeypatch, caplog):
    fail_once(monkeypatch, "add_version", at_call=1)
    assert len(await project.train()) == 3
    assert "is full" in caplog.text


async def test_group_that_met_a_full_disk_is_sent_again_and_trained_once(project, monkeypatch, caplog):
    fail_once(monkeypatch, "add_group", at_call=3)
    await project.train("steps=", "epochs=1")
    assert sorted(each["problem"]["n"] for each in project.rollouts()) == list(range(20))
    assert "is full" in caplog.text


async def test_stage_waits_out_a_full_disk_and_ends_with_the_weights_of_an_unbroken_run(
    stage_project, monkeypatch, caplog
):
    settings = f"data={stage_project.write(CHATS)}", "steps=4", "learner.checkpoint_every=2"
    await stage_project.run("sft", *settings, run="unbroken")
    fail_once(monkeypatch, "finish_step", at_call=4)

    lines = await stage_project.run("sft", *settings)

    assert [line["step"] for line in lines if line["step"]] == [1, 2, 3, 4]
    assert stage_project.weights("sft") == stage_project.weights("unbroken")
    assert "is full" in caplog.text
