"""A short form of benchmarks/fuzz, which tries the same inputs every time."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.fuzz import TARGETS

pytestmark = pytest.mark.system

RUNS = 2000


def test_no_seeded_input_breaks_a_parser(tmp_path):
    # An input's limit is in CPU time, and far above what any takes, so a busy or slow machine does not fail the test.
    options = ["--runs", str(RUNS), "--seed", "1", "--input-seconds", "10", "--findings", str(tmp_path)]
    command = [sys.executable, "-m", "benchmarks.fuzz", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stdout + result.stderr
    for target in TARGETS:
        assert f"{target}: {RUNS} inputs" in result.stdout
