"""The watchdog's own process, which signals the worker when the worker's event loop stands still.

A thread would not do, because a regular expression can hold the interpreter's lock. This file is run as a script, and
imports only the standard library.

Each line on standard input is a sign of life from the worker. It is either the number of seconds that the next line may
take, or `STILL_BLOCKED`. The process counts its own ticks instead of reading a clock, so a worker that was suspended as
a whole is not blamed.
"""

import math
import os
import select
import signal
import sys
from pathlib import Path

TICK_SECONDS = 0.25
INTERRUPT_SIGNAL = signal.SIGUSR2
KILL_SIGNAL = signal.SIGUSR1
STILL_BLOCKED = "+"  # One blocking task was interrupted. The next may be interrupted at once, with a new grace period.

_GRACE_SECONDS = 10  # How long interrupted code has to give way.
_STDIN = 0


def watch(worker_pid: int) -> None:
    """Watches the parent process until it exits, or until it has to be killed."""
    allowed_seconds = math.inf
    blocked_seconds = 0.0
    while os.getppid() == worker_pid:
        readable, _, _ = select.select([_STDIN], [], [], TICK_SECONDS)
        if readable:
            lines = os.read(_STDIN, 1 << 16).decode().split()
            if not lines:
                return
            if lines[-1] == STILL_BLOCKED:
                blocked_seconds = allowed_seconds
            else:
                allowed_seconds = float(lines[-1])
                blocked_seconds = 0.0
        elif not _is_stopped(worker_pid):
            blocked_seconds += TICK_SECONDS
            if blocked_seconds > allowed_seconds + _GRACE_SECONDS:
                print("error: The worker is blocked, and cannot be interrupted. Ending it. It was in:", file=sys.stderr)
                os.kill(worker_pid, KILL_SIGNAL)
                return
            if blocked_seconds > allowed_seconds:
                os.kill(worker_pid, INTERRUPT_SIGNAL)


def _is_stopped(pid: int) -> bool:
    """Returns whether a signal or a debugger has stopped the process."""
    stat = Path(f"/proc/{pid}/stat").read_text()
    _, _, after_name = stat.rpartition(")")
    state = after_name.split()[0]
    return state in ("T", "t")


if __name__ == "__main__":
    watch(int(sys.argv[1]))
