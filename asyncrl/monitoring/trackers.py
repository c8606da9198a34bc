"""Sends a run's metrics to the experiment trackers: TensorBoard, Weights & Biases and MLflow.

Each tracker has a thread of its own, so one that fails or hangs does not stop the run.
"""

import importlib.util
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from asyncrl.config.schema import Training
from asyncrl.runtime.errors import first_line
from asyncrl.types import Metrics

log = logging.getLogger(__name__)

RETRY_SECONDS = 60.0
CLOSING_SECONDS = 8.0  # All trackers together get this long to finish when the run ends.
_MAX_QUEUED_STEPS = 10_000
_IDENTIFIER_FIELDS = ("step", "format", "eval_test", "eval_version")  # These are numbers, but measure nothing.
_MLFLOW_RUN_TAG = "asyncrl.run_id"


class Tracker(Protocol):
    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


_TrackerFactory: TypeAlias = Callable[[Training, str, int], Tracker]


class TensorBoard:
    """Writes event files into the run's tensorboard/ folder."""

    def __init__(self, config: Training, run_id: str, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an earlier process wrote for the steps that are now done again.
        self._writer = SummaryWriter(Path(config.run_dir, "tensorboard"), purge_step=first_step or None)

    def write(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to a Weights & Biases run.

    wandb's own step can only rise, but ours goes back after a crash and for an evaluation that ends late. So our step
    is logged as a field, which is every chart's x-axis.
    """

    def __init__(self, config: Training, run_id: str, first_step: int) -> None:
        import wandb

        self._run = wandb.init(
            project=config.tracking.wandb,
            name=Path(config.run_dir).name,
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=config.run_dir,
            config=config.resolved(),
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


class MLflow:
    """Logs to an MLflow run, in the store that MLFLOW_TRACKING_URI names.

    MLflow chooses its runs' ids itself, so a resumed run finds its MLflow run by a tag that holds our id.
    """

    def __init__(self, config: Training, run_id: str, first_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Otherwise MLflow reports its use to its makers.
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient()
        run = self._find_or_create_run(config, run_id)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")

        # MLflow refuses to change a parameter, so each keeps its first value.
        settings = {_mlflow_key(name): str(value) for name, value in config.flattened().items()}
        new_params = [Param(key, value) for key, value in settings.items() if key not in run.data.params]
        self._client.log_batch(self._run_id, params=new_params, synchronous=True)

    def write(self, step: int, metrics: Metrics) -> None:
        from mlflow.entities import Metric

        milliseconds = int(time.time() * 1000)
        batch = [Metric(_mlflow_key(name), float(value), milliseconds, step) for name, value in metrics.items()]
        self._client.log_batch(self._run_id, metrics=batch, synchronous=True)

    def close(self) -> None:
        self._client.set_terminated(self._run_id)

    def _find_or_create_run(self, config: Training, run_id: str) -> Any:
        name = config.tracking.mlflow
        assert name is not None
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        if runs := self._client.search_runs([experiment_id], f"tags.`{_MLFLOW_RUN_TAG}` = '{run_id}'"):
            return runs[0]
        tags = {_MLFLOW_RUN_TAG: run_id}
        return self._client.create_run(experiment_id, tags=tags, run_name=Path(config.run_dir).name)


def _mlflow_key(name: str) -> str:
    """Returns a name that MLflow accepts. It would refuse a whole step for one name such as `pass@4`."""
    parts = [re.sub(r"[^\w.\- :]|^\.|^$", "_", part) for part in name.split("/")]
    return "/".join(parts)[:250].rstrip("/")


class TrackerThread:
    """Writes to one tracker in the background.

    After a failure it opens the tracker anew and retries the same write. Later steps queue up meanwhile, and a full
    queue drops its oldest.
    """

    def __init__(self, name: str, open_tracker: Callable[[int], Tracker], first_step: int) -> None:
        """`open_tracker` is given the first step that has not been written yet."""
        self._name = name
        self._open_tracker = open_tracker
        self._next_step = first_step
        self._tracker: Tracker | None = None
        self._failures = 0
        self._queue = queue.Queue[tuple[int, Metrics] | None](_MAX_QUEUED_STEPS)  # None ends the thread.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def put(self, step: int, metrics: Metrics) -> None:
        """Queues a step's metrics, and never blocks."""
        self._enqueue((step, metrics))

    def close(self) -> None:
        """Tells the thread to write what is queued and then end. From now on it gives up at the first failure."""
        self._closing.set()
        self._enqueue(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _enqueue(self, item: tuple[int, Metrics] | None) -> None:
        if self._queue.full():
            with suppress(queue.Empty):
                self._queue.get_nowait()
        self._queue.put_nowait(item)

    def _run(self) -> None:
        while item := self._queue.get():
            step, metrics = item
            while not self._try_write(step, metrics):
                if self._closing.wait(RETRY_SECONDS):
                    return
        self._close_tracker()

    def _try_write(self, step: int, metrics: Metrics) -> bool:
        """Writes one step, and returns whether that succeeded."""
        try:
            if self._tracker is None:
                self._tracker = self._open_tracker(self._next_step)
            self._tracker.write(step, metrics)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if self._failures.bit_count() == 1:  # Warn ever more rarely: at each power of two.
                log.warning("tracking.%s failed, and the run goes on: %s", self._name, first_line(error))
            self._close_tracker()
            return False
        self._next_step = max(self._next_step, step + 1)
        return True

    def _close_tracker(self) -> None:
        if self._tracker is not None:
            with suppress(Exception):
                self._tracker.close()
        self._tracker = None


@contextmanager
def tracking(config: Training, run_id: str, resumed_step: int) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
    """Starts the configured trackers, and yields a function that sends a step's fields to all of them.

    `resumed_step` is the last step that will not be done again, or 0 for a new run.
    """
    missing = missing_trackers(config)
    for warning in missing.values():
        log.warning("%s", warning)
    first_step = resumed_step + 1 if resumed_step else 0
    threads = [
        TrackerThread(name, partial(factory, config, run_id), first_step)
        for name, factory in _enabled_trackers(config).items()
        if name not in missing
    ]

    def track(step: int, fields: Mapping[str, Any]) -> None:
        metrics = {
            name: value
            for name, value in fields.items()
            if isinstance(value, int | float) and name not in _IDENTIFIER_FIELDS
        }
        for thread in threads:
            thread.put(step, metrics)

    try:
        yield track
    finally:
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in threads:
            thread.close()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def missing_trackers(config: Training) -> dict[str, str]:
    """Returns a warning for each tracker that is enabled but not installed, by the tracker's name."""
    return {
        name: f"tracking.{name} needs an extra, and is left out. In asyncrl's folder: pip install '.[{name}]'"
        for name in _enabled_trackers(config)
        if importlib.util.find_spec(name) is None
    }


def _enabled_trackers(config: Training) -> dict[str, _TrackerFactory]:
    """Returns the enabled trackers by name. A tracker's setting, its package and its extra all have that name."""
    factories: dict[str, _TrackerFactory] = {}
    if config.tracking.tensorboard:
        factories["tensorboard"] = TensorBoard
    if config.tracking.wandb:
        factories["wandb"] = WeightsAndBiases
    if config.tracking.mlflow:
        factories["mlflow"] = MLflow
    return factories
