"""Runs the commands as processes, as a user would."""

import json
import subprocess
import sys

import pytest

import asyncrl
from benchmarks.harness.runs import command

GRADED_REWARD = """
import sys

def reward(completion, problem, scale: float):
    print("noise", "torch" in sys.modules)
    return scale if completion == str(1 // problem["n"]) else 0
"""


def python_output(*lines):
    """Runs lines of Python in a new interpreter, and returns what they print."""
    return subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True, check=True).stdout


def test_import_and_help_load_no_torch():
    output = python_output(
        "import sys",
        "from asyncrl.cli.app import app",
        "app(['--help'], standalone_mode=False)",
        "print('torch' in sys.modules)",
    )
    assert "rollouts" in output
    assert output.endswith("False\n")


def test_public_names_are_imported_on_first_use():
    output = python_output(
        "import sys, asyncrl", "print('numpy' in sys.modules)", "from asyncrl import *", "print(Game.__module__)"
    )
    assert output.split() == ["False", "asyncrl.envs.games.game"]


def test_package_and_command_name_one_version():
    assert command("--version").stdout == f"asyncrl {asyncrl.__version__}\n"


@pytest.fixture
def graded(tmp_path):
    """The result of `asyncrl grade` on three rows, of which the second makes the reward raise."""
    (tmp_path / "mine.py").write_text(GRADED_REWARD)
    (tmp_path / "rows.csv").write_text("n,completion\n1,<think>0</think>1\n0,1\n1,no\n")
    return command("grade", "mine.py:reward", "rows.csv", "scale=2", cwd=tmp_path)


def test_grade_keeps_the_order_of_rows_and_a_failure_is_no_zero(graded):
    lines = [json.loads(line) for line in graded.stdout.splitlines()]
    assert [line["reward"] for line in lines] == [2, None, 0]
    assert lines[1]["error"].startswith("rows.csv line 3: Traceback")
    assert graded.returncode == 1


def test_grade_loads_no_torch_and_sends_a_rewards_prints_to_stderr(graded):
    assert "noise False" in graded.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "config.toml", "max_lg=1"], '"max_lag"'),
        (["train", "config.toml", "model=./nowhere"], "is not a folder"),
        (["train", "gone.toml"], "no config file"),
        (["rollout", "--learner", "tcp://127.0.0.1:1", "--key", "config.toml"], "kind of key"),
        (["rollout", "--learner", "host", "--key", "gone.key"], "tcp://HOST:PORT"),
        (["rollouts", "."], "no run"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(project, arguments, named):
    result = command(*arguments, cwd=project.folder)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert named in result.stderr
    assert not project.run.exists()
