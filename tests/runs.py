"""This module has moved to benchmarks/harness/."""

from benchmarks.harness.runs import *  # noqa: F403
