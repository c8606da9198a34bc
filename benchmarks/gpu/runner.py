"""Runs commands one after another within a deadline, and carries on past one that fails, crashes or hangs."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

POLL_SECONDS = 0.05
STOP_SECONDS = 2  # A process gets this long to print its stack, and as long again to die.
RELAYED_BYTES_PER_POLL = 1 << 20


@dataclass(frozen=True)
class Part:
    """A command that passes by exiting with status 0. The last line that it prints goes into the summary."""

    name: str
    command: Sequence[str]
    weight: float = 1
    """Its share of the time, relative to the other parts."""
    needs: str | None = None
    """The name of an earlier part that must have passed."""


@dataclass(frozen=True)
class Result:
    """How a part ended."""

    name: str
    status: Literal["passed", "failed", "crashed", "timed out", "skipped"]
    seconds: float
    detail: str

    def __str__(self) -> str:
        return f"{self.status.upper():9} {self.name} ({self.seconds:.0f} s): {self.detail}"


def run_parts(parts: Sequence[Part], deadline: float, cwd: Path, environment: Mapping[str, str]) -> list[Result]:
    """Runs the parts by a `time.monotonic` deadline. The time that one leaves unused goes to those after it."""
    results: list[Result] = []
    for index, part in enumerate(parts):
        passed = [result.name for result in results if result.status == "passed"]
        seconds_left = deadline - time.monotonic()
        if part.needs and part.needs not in passed:
            result = Result(part.name, "skipped", 0, f'It needs "{part.needs}".')
        elif seconds_left <= 0:
            result = Result(part.name, "skipped", 0, "No time was left.")
        else:
            weight_left = sum(later.weight for later in parts[index:])
            limit = seconds_left * part.weight / weight_left
            print(f"\n--- {part.name}, for at most {limit:.0f} s", flush=True)
            result = _run_part(part, limit, cwd, environment)
        print(result, flush=True)
        results.append(result)
    return results


def summarize(results: Sequence[Result]) -> int:
    """Prints the results together, and returns the exit status: 0 only if all of them passed."""
    passed = [result for result in results if result.status == "passed"]
    print(f"\n--- Summary: {len(passed)} of {len(results)} passed", *results, sep="\n", flush=True)
    return 0 if len(passed) == len(results) else 1


def _run_part(part: Part, limit: float, cwd: Path, environment: Mapping[str, str]) -> Result:
    """Runs one part. Its output goes through a file, because a process that outlives it would hold a pipe open."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile() as log, Path(log.name).open("rb") as output:
        try:
            process = subprocess.Popen(
                part.command,
                cwd=cwd,
                env={**environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_disable_core_dumps,
            )
        except OSError as error:
            return Result(part.name, "failed", 0, str(error))
        try:
            while process.poll() is None and time.monotonic() < started + limit:
                _relay(output)
                time.sleep(POLL_SECONDS)
            exit_status = process.poll()
            if exit_status is None:
                _signal_group(process, signal.SIGABRT)  # Python's fault handler then prints where each thread hangs.
        finally:
            _signal_group(process, signal.SIGKILL)
        _relay(output)
        last_line = _last_line(output)
    seconds = time.monotonic() - started
    if exit_status is None:
        return Result(part.name, "timed out", seconds, f"It was stopped at its limit of {limit:.0f} s.")
    if exit_status < 0:
        return Result(part.name, "crashed", seconds, f"Signal {-exit_status}: {signal.strsignal(-exit_status)}.")
    return Result(part.name, "passed" if exit_status == 0 else "failed", seconds, last_line)


def _disable_core_dumps() -> None:
    """Keeps an aborted process from spending the time and the disk on gigabytes of memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    """Signals a part's process group, and waits only briefly: a process that is stuck in a GPU driver cannot die."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)


def _relay(output: BinaryIO) -> None:
    sys.stdout.buffer.write(output.read(RELAYED_BYTES_PER_POLL))
    sys.stdout.buffer.flush()


def _last_line(output: BinaryIO) -> str:
    size = output.seek(0, os.SEEK_END)
    output.seek(max(0, size - 1000))
    tail = output.read(1000).decode(errors="replace")
    return tail.strip().rpartition("\n")[2].strip("= ")
