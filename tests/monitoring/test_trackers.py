import importlib.util
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asyncrl.cli.rollback import roll_back
from asyncrl.monitoring import trackers


class FlakyTracker:
    """Raises each of `errors` once before it records any step, and always fails to close."""

    def __init__(self, errors=()):
        self.steps = []
        self._errors = list(errors)

    def write(self, step, metrics):
        if self._errors:
            raise self._errors.pop(0)
        self.steps.append(step)

    def close(self):
        raise OSError


async def test_tensorboard_has_each_step_once_even_after_a_rollback(project):
    overrides = ["tracking.tensorboard=true", "learner.checkpoint_every=1", project.with_eval]
    await project.train(*overrides)
    roll_back(project.run, 1)
    lines = await project.train(*overrides, "steps=4")

    events = EventAccumulator(str(project.run / "tensorboard")).Reload()
    for name in ("reward", "eval_reward"):
        expected = [(line["step"], pytest.approx(line[name])) for line in lines if name in line]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


@pytest.mark.system
async def test_weights_and_biases_receives_every_step(project, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 60)
    lines = await project.train("tracking.wandb=test")

    assert "failed" not in caplog.text
    (record_file,) = project.run.glob("wandb/offline-run-*/*.wandb")
    record = record_file.read_bytes()
    for line in lines:
        assert repr(line["elapsed"]).encode() in record


async def test_tracker_that_fails_is_retried_and_loses_no_step(project, monkeypatch, caplog):
    tracker = FlakyTracker([SystemExit(1), OSError("no route")])
    monkeypatch.setattr(trackers, "TensorBoard", lambda *_: tracker)
    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0)
    lines = await project.train("tracking.tensorboard=true")

    assert len(lines) == 3
    assert tracker.steps == [1, 2, 3]
    assert "tracking.tensorboard failed" in caplog.text


async def test_tracker_that_hangs_holds_up_neither_the_run_nor_another_tracker(project, monkeypatch):
    other_tracker = FlakyTracker()
    never_set = threading.Event()
    monkeypatch.setattr(trackers, "TensorBoard", lambda *_: other_tracker)
    monkeypatch.setattr(trackers, "WeightsAndBiases", lambda *_: never_set.wait())
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 1)
    lines = await project.train("tracking.tensorboard=true", "tracking.wandb=test")

    assert len(lines) == 3
    assert other_tracker.steps == [1, 2, 3]


async def test_missing_extra_is_named_and_the_run_goes_on(project, monkeypatch, caplog):
    find_spec = importlib.util.find_spec

    def find_all_but_wandb(name, package=None):
        return None if name == "wandb" else find_spec(name, package)

    monkeypatch.setattr(importlib.util, "find_spec", find_all_but_wandb)
    lines = await project.train("tracking.wandb=test")

    assert len(lines) == 3
    assert "pip install '.[wandb]'" in caplog.text
