"""This module has moved to benchmarks/harness/."""

from benchmarks.harness.tiny import *  # noqa: F403
