"""Checks, trains, reads and samples the project that `asyncrl init` writes."""

import json

import pytest

from benchmarks.harness.runs import command
from tests import commands

API_KEY = "a dummy secret"
RUN = "task/runs/first"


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


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("new-project")


@pytest.fixture(scope="module")
def training(workspace, files):
    """The result of `asyncrl train` on a new project, with a secret in its environment."""
    arguments = init_project(workspace, files.name)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SGLANG_API_KEY", API_KEY)
        return command("train", *arguments, cwd=workspace)


@pytest.fixture
def folder(workspace, training):
    """The folder in which `training` ran. Tests only read its run."""
    assert training.returncode == 0, training.stderr
    return workspace


def test_train_shows_its_progress_and_what_to_do_next(training):
    assert training.stderr == ""
    assert training.returncode == 0
    for expected in ("step 2/2", "before", "A reply", f"asyncrl sample {RUN}"):
        assert expected in training.stdout


def test_no_secret_is_printed_or_written_outside_the_key_files(folder, training):
    run = folder / RUN
    key_secrets = [json.loads(key.read_text())["secret"] for key in run.glob("*.key")]
    assert key_secrets
    other_files = [file for file in run.rglob("*") if file.is_file() and file.suffix != ".key"]
    for secret in (API_KEY, *key_secrets):
        assert secret not in training.stdout
        assert [file for file in other_files if secret.encode() in file.read_bytes()] == []


def test_workers_output_goes_to_its_log(folder):
    assert "Joined run" in (folder / RUN / "logs/worker-0.log").read_text()


def test_rollback_without_a_step_lists_the_checkpoints(folder):
    assert command("rollback", folder / RUN).stdout.startswith("step 2  reward")


def test_rollouts_prints_a_line_for_each_problem(folder):
    output = command("rollouts", RUN, cwd=folder).stdout
    lines = [json.loads(line) for line in output.splitlines()]
    assert len(lines) == 16
    assert lines[0].keys() >= {"id", "env", "problem", "fate", "step", "rewards", "text", "metrics"}


def test_sample_is_greedy_by_default(folder):
    output = commands.run("sample", RUN, "Hi", "-n", "2", cwd=folder).stdout
    first, second = output.removesuffix("\n").split("\n---\n")
    assert first != ""
    assert first == second
