import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asyncrl.cli.rollback import roll_back
from asyncrl.monitoring import sinks


async def test_tensorboard_has_each_step_once_also_after_a_rollback(project):
    keys = "tracking.tensorboard=true", "learner.checkpoint_every=1", project.with_eval
    await project.train(*keys)
    roll_back(project.run, 1)
    lines = await project.train(*keys, "steps=4")
    events = EventAccumulator(str(project.run / "tensorboard")).Reload()
    for name in ("reward", "eval_reward"):
        expected = [(line["step"], pytest.approx(line[name])) for line in lines if name in line]
        assert [(each.step, each.value) for each in events.Scalars(name)] == expected


@pytest.mark.system
async def test_weights_and_biases_is_given_the_steps(project, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sinks, "CLOSING_SECONDS", 60)
    lines = await project.train("tracking.wandb=test")
    (record,) = project.run.glob("wandb/offline-run-*/*.wandb")
    assert "failed" not in caplog.text
    assert all(repr(line["elapsed"]).encode() in record.read_bytes() for line in lines)


async def test_sink_that_fails_is_tried_again_and_one_that_hangs_holds_nothing_up(project, monkeypatch, caplog):
    written, faults, never = [], [OSError("no route"), SystemExit(1)], threading.Event()

    class Flaky:
        def __init__(self, *_):
            pass

        def write(self, step, numbers):
            if faults:
                raise faults.pop()
            written.append(step)

        def close(self):
            raise OSError

    monkeypatch.setattr(sinks, "TensorBoard", Flaky)
    monkeypatch.setattr(sinks, "WeightsAndBiases", lambda *_: never.wait())
    monkeypatch.setattr(sinks, "RETRY_SECONDS", 0)
    monkeypatch.setattr(sinks, "CLOSING_SECONDS", 1)
    lines = await project.train("tracking.tensorboard=true", "tracking.wandb=test")
    assert (len(lines), written) == (3, [1, 2, 3])
    assert "tracking.tensorboard failed" in caplog.text


async def test_missing_extra_is_named_and_the_run_goes_on(project, monkeypatch, caplog):
    find = sinks.importlib.util.find_spec
    monkeypatch.setattr(
        sinks.importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find(name, *rest)
    )
    assert len(await project.train("tracking.wandb=test")) == 3
    assert "pip install '.[wandb]'" in caplog.text
