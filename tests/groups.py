"""This module has moved to benchmarks/harness/."""

from benchmarks.harness.groups import *  # noqa: F403
