"""TensorBoard and Weights & Biases. Each has a thread of its own, so that no fault of theirs stops a run."""

import importlib.util
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from asyncrl.config.schema import Training
from asyncrl.runtime.errors import first_line
from asyncrl.types import Metrics

log = logging.getLogger(__name__)

RETRY_SECONDS, CLOSING_SECONDS = 60.0, 8.0
_WAITING_LINES = 10_000
_NO_MEASURES = ("step", "format", "eval_test", "eval_version")


class Sink(Protocol):
    def write(self, step: int, numbers: Metrics) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, config: Training, run: str, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What an earlier process wrote of steps that are done again is hidden.
        self._writer = SummaryWriter(Path(config.run_dir, "tensorboard"), purge_step=first_step or None)

    def write(self, step: int, numbers: Metrics) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Its own step can only rise, and ours goes back after a crash and for an evaluation. So ours is a field."""

    def __init__(self, config: Training, run: str, first_step: int) -> None:
        import wandb

        self._run = wandb.init(
            project=config.tracking.wandb,
            name=Path(config.run_dir).name,
            id=run,
            resume="allow",
            reinit="create_new",
            dir=config.run_dir,
            config=config.resolved(),
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, numbers: Metrics) -> None:
        self._run.log({"step": step, **numbers})

    def close(self) -> None:
        self._run.finish()


def _chosen(config: Training) -> dict[str, Callable[[Training, str, int], Sink]]:
    sinks: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
    return {name: sink for name, sink in sinks.items() if getattr(config.tracking, name)}


def missing_sinks(config: Training) -> dict[str, str]:
    """Each with a warning."""
    return {
        name: f"tracking.{name} needs an extra, and is left out. In asyncrl's folder: pip install '.[{name}]'"
        for name in _chosen(config)
        if importlib.util.find_spec(name) is None
    }


class SinkThread:
    """A line that a sink fails on is tried again, with a new one, until newer lines crowd it out."""

    def __init__(self, name: str, open_sink: Callable[[int], Sink], first_step: int) -> None:
        self._name, self._open, self._next_step = name, open_sink, first_step
        self._lines = queue.Queue[tuple[int, Metrics] | None](_WAITING_LINES)
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._closing = threading.Event()
        self.thread.start()

    def put(self, line: tuple[int, Metrics] | None) -> None:
        if self._lines.full():
            with suppress(queue.Empty):
                self._lines.get_nowait()
        self._lines.put_nowait(line)

    def close(self) -> None:
        self._closing.set()
        self.put(None)

    def _run(self) -> None:
        sink, failures, line = None, 0, self._lines.get()
        while line:
            try:
                sink = sink or self._open(self._next_step)
                sink.write(*line)
            except (Exception, SystemExit) as error:
                if (failures := failures + 1).bit_count() == 1:  # ever more rarely
                    log.warning("tracking.%s failed, and the run goes on: %s", self._name, first_line(error))
                sink = _closed(sink)
                if self._closing.wait(RETRY_SECONDS):
                    return
            else:
                self._next_step, line = max(self._next_step, line[0] + 1), self._lines.get()
        _closed(sink)


def _closed(sink: Sink | None) -> Sink | None:
    with suppress(Exception):
        if sink:
            sink.close()
    return None


@contextmanager
def tracking(config: Training, run: str, step: int) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
    """Gives a function that takes a step's fields. `step` is the last that will not be done again."""
    missing = missing_sinks(config)
    for warning in missing.values():
        log.warning("%s", warning)
    sinks = {name: sink for name, sink in _chosen(config).items() if name not in missing}
    feeds = [SinkThread(name, partial(sink, config, run), step and step + 1) for name, sink in sinks.items()]

    def track(step: int, fields: Mapping[str, Any]) -> None:
        numbers = {k: v for k, v in fields.items() if isinstance(v, int | float) and k not in _NO_MEASURES}
        for feed in feeds:
            feed.put((step, numbers))

    try:
        yield track
    finally:
        deadline = time.monotonic() + CLOSING_SECONDS
        for feed in feeds:
            feed.close()
        for feed in feeds:
            feed.thread.join(max(0, deadline - time.monotonic()))
