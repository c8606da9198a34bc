"""The commands, as processes."""

import json
import signal
import socket
import subprocess
import sys

import pytest

import asyncrl
from benchmarks.harness.runs import command, is_alive, started, wait_until
from tests import commands


def test_import_and_help_load_no_torch():
    code = (
        "import sys, asyncrl.cli.app as cli; cli.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "rollouts" in output
    assert output.endswith("False\n")


def test_public_names_are_imported_on_first_use():
    code = "import sys, asyncrl; print('numpy' in sys.modules); from asyncrl import *; print(Game.__module__)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["False", "asyncrl.envs.games.game"]


def test_package_and_command_name_one_version():
    assert command("--version").stdout == f"asyncrl {asyncrl.__version__}\n"


def test_new_project_is_checked_trained_read_and_sampled(tmp_path, files, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "a dummy secret")
    assert command("init", "task", cwd=tmp_path).returncode == 0
    assert "exists already" in command("init", "task", cwd=tmp_path).stderr
    settings = "task/config.toml", f"model={files.name}", "steps=2", "eval.limit=4"
    _, checked, _ = commands.run("check", *settings, cwd=tmp_path)
    assert "400 training problems" in checked
    assert "| <|im_start|>user" in checked
    assert 'the reply "42" scores 0' in checked
    assert "would sample with" in checked
    assert "max_lag = 2 allows 192 sequences in flight" in checked
    assert not (tmp_path / "task/runs").exists()

    trained = command("train", *settings, cwd=tmp_path)
    assert (trained.returncode, trained.stderr) == (0, "")
    for expected in ("step 2/2", "before", "A reply", "asyncrl sample task/runs/first"):
        assert expected in trained.stdout
    run = tmp_path / "task/runs/first"
    written = [file.read_bytes() for file in run.rglob("*") if file.is_file() and file.suffix != ".key"]
    for secret in ("a dummy secret", *(json.loads(key.read_text())["secret"] for key in run.glob("*.key"))):
        assert not any(secret.encode() in each for each in (*written, trained.stdout.encode()))
    assert "Joined run" in (run / "logs/worker-0.log").read_text()
    assert command("rollback", run).stdout.startswith("step 2  reward")
    lines = [json.loads(line) for line in command("rollouts", "task/runs/first", cwd=tmp_path).stdout.splitlines()]
    assert len(lines) == 16
    assert lines[0].keys() >= {"id", "env", "problem", "fate", "step", "rewards", "text", "metrics"}
    _, sampled, _ = commands.run("sample", "task/runs/first", "Hi", "-n", "2", cwd=tmp_path)
    first, second = sampled.removesuffix("\n").split("\n---\n")
    assert first == second != ""


def test_completions_are_graded_in_order_without_a_model_and_a_failure_is_no_zero(tmp_path):
    (tmp_path / "mine.py").write_text("""
import sys
def reward(completion, problem, scale: float):
    print("noise", "torch" in sys.modules)
    return scale * (completion == str(1 // problem["n"]))
""")
    (tmp_path / "rows.csv").write_text("n,completion\n1,<think>0</think>1\n0,1\n1,no\n")
    result = command("grade", "mine.py:reward", "rows.csv", "scale=2", cwd=tmp_path)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.returncode, [line["reward"] for line in lines]) == (1, [2, None, 0])
    assert lines[1]["error"].startswith("rows.csv line 3: Traceback")
    assert "noise False" in result.stderr


@pytest.mark.system
def test_however_train_is_ended_or_its_children_crash_no_process_is_left_and_nothing_is_lost(project):
    log = project.folder / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"learner.listen=tcp://127.0.0.1:{free.getsockname()[1]}"
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        goal = len(project.metrics()) + 3
        with started("train", project.config, "steps=", listen, log=log) as launcher:
            wait_until(lambda goal=goal: len(project.metrics()) >= goal)
            family = [launcher, *launcher.children(recursive=True)]
            launcher.send_signal(number)
            wait_until(lambda family=family: not any(map(is_alive, family)), 30)
            assert len(family) > 4  # with the worker's watchdog and graders
            assert launcher.wait() == status
    assert "Traceback" not in log.read_text()

    epochs = len(project.metrics()) // 10 + 10
    with started("train", project.config, "steps=", f"epochs={epochs}", log=log) as launcher:
        wait_until(lambda: len(project.metrics()) >= goal + 20)
        for child in launcher.children():
            child.kill()
        assert launcher.wait(120) == 0
    assert log.read_text().count("Starting it again") == 2
    assert sorted(each["problem"]["n"] for each in project.rollouts()) == sorted(list(range(20)) * epochs)
    assert [line["step"] for line in project.metrics()] == list(range(1, 10 * epochs + 1))


def test_ctrl_c_during_start_up_leaves_no_process_and_no_run(project):
    log = project.folder / "log"
    with started("train", project.config, log=log) as launcher:
        wait_until(lambda: "Loading" in log.read_text())
        for child in (children := launcher.children()):
            child.suspend()  # however slow its start-up is
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(15) == 130
        assert children
        assert not any(map(is_alive, children))
    assert not project.run.exists()


@pytest.mark.system
def test_second_ctrl_c_ends_every_process_at_once(project):
    log = project.folder / "log"
    with started("train", project.config, "steps=", log=log) as launcher:
        wait_until(lambda: "Workers join" in log.read_text() and project.metrics())
        for child in (children := launcher.children()):
            child.suspend()
        launcher.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in log.read_text())
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(15) == 130
        wait_until(lambda: not any(map(is_alive, children)), 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "config.toml", "max_lg=1"], 'Did you mean "max_lag"?'),
        (["train", "config.toml", "model=./nowhere"], "is not a folder"),
        (["train", "gone.toml"], "no config file"),
        (["rollout", "--learner", "tcp://127.0.0.1:1", "--key", "config.toml"], "not the right kind of key"),
        (["rollout", "--learner", "host", "--key", "gone.key"], "tcp://HOST:PORT"),
        (["rollouts", "."], "There is no run"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(project, arguments, message):
    result = command(*arguments, cwd=project.folder)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not project.run.exists()
