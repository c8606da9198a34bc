"""This module has moved to benchmarks/harness/."""

from benchmarks.harness.audit import *  # noqa: F403
