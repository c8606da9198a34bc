"""Checks command lines against the CLI without running them, and runs them in processes that start quickly."""

import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import typer.main

from asyncrl.cli.app import app
from asyncrl.config import load_config, override_rollout
from asyncrl.config.loading import env_settings, load_as
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.stages import STAGES
from asyncrl.config.tinker import load_tinker_config
from benchmarks.harness.forking import fork_command, fork_python
from benchmarks.harness.runs import kill_family


class Finished(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def parse(arguments):
    """Returns the command's name. It raises if the command, an option or a setting does not exist."""
    name, *rest = arguments
    command = typer.main.get_command(app).commands[name]
    given = command.make_context(name, rest).params
    overrides = given.get("overrides") or []
    if given.get("address"):
        Learner(listen=given["address"])
    if name == "rollout":
        override_rollout(Rollout(), overrides)
    elif name == "tinker-server":
        load_tinker_config(given["model"], overrides)
    elif name == "grade":
        env_settings(given["kind"], overrides)
    elif name in STAGES:
        required = ["model=any", "data=any"]
        if name == "constitutional":
            required.append("principles=['Any.']")
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as empty:
            load_as(STAGES[name], empty.name, [*required, *overrides])
    elif overrides:
        load_config("arithmetic", overrides)
    return name


def start(arguments, cwd, log):
    """Starts a command. Its output goes to `log`, and its errors to the same path with ".err" added."""
    return fork_command(arguments, cwd, log, f"{log}.err")


@contextmanager
def running(*arguments, log):
    """Yields a command's `multiprocessing.Process`, and kills it with its descendants at the end of the block."""
    log.touch()
    process = fork_command(arguments, log.parent, log, log)
    try:
        yield process
    finally:
        if process.is_alive():
            with suppress(psutil.NoSuchProcess):
                kill_family(psutil.Process(process.pid))


def exit_status(process, seconds=200):
    """Waits for a command to end. It returns None if the command is still running after `seconds`."""
    process.join(seconds)
    return process.exitcode


def run(*arguments, cwd):
    """Runs a command to its end."""
    return run_python("-m", "asyncrl", *arguments, cwd=cwd)


def run_python(*arguments, cwd):
    """Runs a script, or "-m" and a module, to its end."""
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        process = fork_python(arguments, cwd, stdout, stderr)
        try:
            process.join(200)
        finally:
            process.kill()
        return Finished(process.exitcode, stdout.read_text(), stderr.read_text())
