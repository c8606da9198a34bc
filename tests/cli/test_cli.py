"""Runs the commands as processes, as a user would."""

import json
import subprocess
import sys

import pytest

import asyncrl
from benchmarks.harness.runs import command
from tests import commands

API_KEY = "a dummy secret"
RUN = "task/runs/first"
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


def init_project(folder, model):
    """Runs `asyncrl init`, and returns the arguments that check or train its project with a tiny model."""
    assert command("init", "task", cwd=folder).returncode == 0
    return ["task/config.toml", f"model={model}", "steps=2", "eval.limit=4"]


def test_init_does_not_overwrite_a_project(tmp_path, files):
    init_project(tmp_path, files.name)
    assert "exists already" in command("init", "task", cwd=tmp_path).stderr


def test_check_describes_a_new_project_and_starts_no_run(tmp_path, files):
    arguments = init_project(tmp_path, files.name)

    output = commands.run("check", *arguments, cwd=tmp_path).stdout

    assert "400 training problems" in output
    assert "| <|im_start|>user" in output
    assert 'the reply "42" scores 0' in output
    assert "would sample with" in output
    assert "max_lag = 2 allows 192 sequences in flight" in output
    assert not (tmp_path / "task/runs").exists()


class TestTrainedNewProject:
    """These tests share one run of `asyncrl train` on the project that `asyncrl init` writes."""

    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory):
        return tmp_path_factory.mktemp("new-project")

    @pytest.fixture(scope="class", autouse=True)
    def training(self, folder, files):
        arguments = init_project(folder, files.name)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("SGLANG_API_KEY", API_KEY)
            return command("train", *arguments, cwd=folder)

    def test_train_shows_its_progress_and_what_to_do_next(self, training):
        assert training.stderr == ""
        assert training.returncode == 0
        for expected in ("step 2/2", "before", "A reply", f"asyncrl sample {RUN}"):
            assert expected in training.stdout

    def test_no_secret_is_printed_or_written_outside_the_key_files(self, folder, training):
        run = folder / RUN
        key_secrets = [json.loads(key.read_text())["secret"] for key in run.glob("*.key")]
        assert key_secrets
        other_files = [file for file in run.rglob("*") if file.is_file() and file.suffix != ".key"]
        for secret in (API_KEY, *key_secrets):
            assert secret not in training.stdout
            assert [file for file in other_files if secret.encode() in file.read_bytes()] == []

    def test_workers_output_goes_to_its_log(self, folder):
        assert "Joined run" in (folder / RUN / "logs/worker-0.log").read_text()

    def test_rollback_without_a_step_lists_the_checkpoints(self, folder):
        assert command("rollback", folder / RUN).stdout.startswith("step 2  reward")

    def test_rollouts_prints_a_line_for_each_problem(self, folder):
        output = command("rollouts", RUN, cwd=folder).stdout
        lines = [json.loads(line) for line in output.splitlines()]
        assert len(lines) == 16
        assert lines[0].keys() >= {"id", "env", "problem", "fate", "step", "rewards", "text", "metrics"}

    def test_sample_is_greedy_by_default(self, folder):
        output = commands.run("sample", RUN, "Hi", "-n", "2", cwd=folder).stdout
        first, second = output.removesuffix("\n").split("\n---\n")
        assert first != ""
        assert first == second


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
