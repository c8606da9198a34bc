"""Starts a real training command, and measures it from outside."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import psutil

ROOT = Path(__file__).parents[2]

StopCondition = Callable[[list[dict]], object]
"""Gets the lines of metrics so far, and returns something true if they are enough."""


@dataclass(frozen=True)
class MeasuredRun:
    lines: list[dict]  # the metrics, from step 1 on
    start_up_seconds: float  # before `elapsed` began to count
    peak_gb: float  # the proportional set sizes of all its processes, so that a shared page counts once

    def step_seconds(self, steps: int, skip: int = 0) -> float:
        """Returns the mean time of a step. The first takes longest, because nothing overlaps with its sampling."""
        began = self.lines[skip - 1]["elapsed"] if skip else 0
        return (self.lines[steps - 1]["elapsed"] - began) / (steps - skip)

    def mean(self, metric: str, steps: int) -> float:
        return mean(line[metric] for line in self.lines[:steps])


def first_reaching(lines: list[dict], reward: float) -> dict | None:
    """Returns the first line at which the mean reward of the last three steps is at least `reward`."""
    for end in range(3, len(lines) + 1):
        if mean(line["reward"] for line in lines[end - 3 : end]) >= reward:
            return lines[end - 1]
    return None


def processor() -> str:
    """Describes this machine's processor. A virtual machine may hide its name, but not its family and model."""
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    extensions = sorted({"avx2", "avx512_vnni", "avx512_bf16", "amx_bf16"} & set(fields["flags"].split()))
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}; {', '.join(extensions)})"


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="speed-"))


def measure_asyncrl(arguments: list[str], until: StopCondition | None = None, variant: str = "") -> MeasuredRun:
    """Measures `asyncrl train`, or one of the variants in variants.py."""
    folder = new_folder()
    module = ["benchmarks.speed.variants", variant] if variant else ["asyncrl"]
    return measure([*module, "train", *arguments, f"run_dir={folder / 'run'}"], folder, until)


def measure(command: list[str], folder: Path, until: StopCondition | None = None) -> MeasuredRun:
    """Runs `python -m COMMAND` to its end, or until `until` holds. It must write `run/metrics.jsonl` in `folder`."""
    began = time.monotonic()
    process = _start(command, folder / "log")
    start_up_seconds = math.inf
    peak_bytes = 0
    try:
        while True:
            status = process.poll()
            lines = _read_steps(folder / "run" / "metrics.jsonl")
            if lines:
                start_up_seconds = min(start_up_seconds, time.monotonic() - began - lines[-1]["elapsed"])
            if status:
                raise RuntimeError(f"The run failed: see {folder / 'log'}")
            if status == 0 or (until and until(lines)):
                return MeasuredRun(lines, start_up_seconds, peak_bytes / 1e9)
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in _family(process)))
            time.sleep(1)
    finally:
        with suppress(psutil.Error):
            for member in _family(process):
                member.kill()
        process.wait()


def _start(command: list[str], log: Path) -> psutil.Popen:
    search_path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    with log.open("w") as output:
        return psutil.Popen(
            [sys.executable, "-P", "-m", *command], stdout=output, stderr=subprocess.STDOUT, env=environment
        )


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [*process.children(recursive=True), process]


def _read_steps(file: Path) -> list[dict]:
    text = file.read_text() if file.exists() else ""
    *complete_lines, _ = text.split("\n")
    return [line for line in map(json.loads, complete_lines) if line["step"] > 0]
