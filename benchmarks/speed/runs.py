"""A real run from its command's start, measured from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import psutil

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    lines: list[dict]
    start_up: float  # the seconds before `elapsed` began to count
    peak_gb: float  # the proportional set sizes of all its processes, so that a shared page counts once

    def pace(self, steps: int, skip: int = 0) -> float:
        """Seconds a step. The first takes longest, because nothing overlaps with its sampling."""
        return (self.lines[steps - 1]["elapsed"] - (self.lines[skip - 1]["elapsed"] if skip else 0)) / (steps - skip)

    def mean(self, field: str, steps: int) -> float:
        return mean(line[field] for line in self.lines[:steps])


def reaching(lines: list[dict], reward: float) -> dict | None:
    """The first step at which the mean reward of three steps is as high."""
    ends = range(3, len(lines) + 1)
    return next((lines[end - 1] for end in ends if mean(x["reward"] for x in lines[end - 3 : end]) >= reward), None)


def ours(arguments: list[str], until=lambda lines: False, variant: str | None = None) -> Run:
    folder = new_folder()
    module = ["benchmarks.speed.variants", variant] if variant else ["asyncrl"]
    return measure([*module, "train", *arguments, f"run_dir={folder / 'run'}"], folder, until)


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="speed-"))


def measure(command: list[str], folder: Path, until) -> Run:
    """It runs to its end, or until its lines of metrics are enough."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    began, start_up, peak = time.monotonic(), float("inf"), 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", *command],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": path},
        )
    try:
        while True:
            status, lines = process.poll(), _lines(folder / "run" / "metrics.jsonl")
            if lines:
                start_up = min(start_up, time.monotonic() - began - lines[-1]["elapsed"])
            if status:
                raise RuntimeError(f"It failed: see {folder / 'log'}")
            if status == 0 or until(lines):
                return Run(lines, start_up, peak / 1e9)
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
            time.sleep(1)
    finally:
        with suppress(psutil.Error):
            for each in [*process.children(True), process]:
                each.kill()
        process.wait()


def _lines(file: Path) -> list[dict]:
    text = file.read_text() if file.exists() else ""
    return [line for line in map(json.loads, text.split("\n")[:-1]) if line["step"] > 0]
