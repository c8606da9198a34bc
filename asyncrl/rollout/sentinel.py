"""The watchdog's own process: a thread would not do, because a regular expression can hold the interpreter's lock.

Each line of input is a sign of life from its parent: the seconds that the next may take, or "+" for some progress while
still blocked. It counts its own ticks and not the time, so a worker that was frozen as a whole is not blamed.
"""

import math
import os
import select
import signal
import sys
from pathlib import Path

TICK_SECONDS = 0.25
INTERRUPT, END = signal.SIGUSR2, signal.SIGUSR1
_PATIENCE_SECONDS = 10  # for code to give way, once it is interrupted


def watch(worker: int) -> None:
    allowed, blocked = math.inf, 0.0
    while os.getppid() == worker:
        if select.select([0], [], [], TICK_SECONDS)[0]:
            if not (lines := os.read(0, 1 << 16).split()):
                return
            allowed, blocked = (allowed, allowed) if lines[-1] == b"+" else (float(lines[-1]), 0.0)
        elif Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[0] not in "Tt":
            blocked += TICK_SECONDS
            if blocked > allowed + _PATIENCE_SECONDS:
                print("error: The worker is blocked, and cannot be interrupted. Ending it. It was in:", file=sys.stderr)
                return os.kill(worker, END)
            if blocked > allowed:
                os.kill(worker, INTERRUPT)


if __name__ == "__main__":
    watch(int(sys.argv[1]))
