"""This module has moved to benchmarks/harness/."""

from benchmarks.harness.scraping import *  # noqa: F403
