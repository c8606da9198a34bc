import importlib.util
import os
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


@pytest.fixture(scope="module")
def mlflow_client(tmp_path_factory):
    """A client of a local MLflow store, to which the tracker writes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")
        patch.setattr(trackers, "CLOSING_SECONDS", 60)
        from mlflow import MlflowClient

        yield MlflowClient()


def mlflow_runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


async def test_resumed_run_continues_its_mlflow_run(project, mlflow_client):
    await project.train("tracking.mlflow=resumed", "steps=2")
    lines = await project.train("tracking.mlflow=resumed", "steps=4")

    (run,) = mlflow_runs(mlflow_client, "resumed")
    history = mlflow_client.get_metric_history(run.info.run_id, "reward")
    assert sorted((point.step, point.value) for point in history) == [(line["step"], line["reward"]) for line in lines]
    assert len(history) == 4
    assert run.data.params["steps"] == "2"
    assert run.info.status == "FINISHED"


def test_two_runs_with_one_name_get_an_mlflow_run_each(project, mlflow_client):
    for run_id, reward in (("first", 1), ("second", 2)):
        with trackers.tracking(project.load("tracking.mlflow=two"), run_id, 0) as track:
            track(1, {"reward": reward})

    assert sorted(run.data.metrics["reward"] for run in mlflow_runs(mlflow_client, "two")) == [1, 2]


def test_mlflow_gets_a_step_whose_names_and_values_it_would_refuse(project, mlflow_client):
    fields = {"pass@4": 0.5, "env/../a//b": 1, "n" * 300: 2, "passed": True}
    with trackers.tracking(project.load("tracking.mlflow=names"), "id", 0) as track:
        track(1, fields)

    (run,) = mlflow_runs(mlflow_client, "names")
    assert run.data.metrics == {"pass_4": 0.5, "env/_./a/_/b": 1, "n" * 250: 2, "passed": 1}


def test_mlflow_telemetry_is_off_by_default(project, mlflow_client, monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "true")  # It keeps the telemetry off even if this test fails.
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    trackers.MLflow(project.load("tracking.mlflow=telemetry"), "id", 0).close()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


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
