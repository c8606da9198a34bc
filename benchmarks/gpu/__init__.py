"""Checks asyncrl on one GPU, with random weights and no download: the CUDA tests, the whole loop and the timings.

The command itself (`__main__`, `runner` and `wheels`) imports neither torch nor asyncrl, so no fault of theirs can end
it. Each of the other modules runs in a process of their own.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
