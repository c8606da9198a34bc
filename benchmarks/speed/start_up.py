"""Times `--help`, and the quickstart until its first replies have been sampled, with the model cached.

python -m benchmarks.speed.start_up
"""

import subprocess
import sys
import time
from statistics import median

from benchmarks.speed.runs import new_folder

COMMAND = [sys.executable, "-m", "asyncrl"]


def help_seconds() -> float:
    began = time.monotonic()
    subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
    return time.monotonic() - began


def first_sample_seconds() -> float:
    """Returns the time until a worker is ready: the learner has its first replies, and has checked their logprobs."""
    command = [*COMMAND, "train", "arithmetic", f"run_dir={new_folder() / 'run'}"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            return next(time.monotonic() - began for line in process.stdout if "is ready" in line)
        finally:
            process.terminate()


if __name__ == "__main__":
    print(f"--help: {median(help_seconds() for _ in range(9)):.2f} s, the median of nine")
    print(f"The first sample: {[round(first_sample_seconds(), 1) for _ in range(3)]} s")
