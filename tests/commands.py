"""Command lines, checked against the CLI without being run, or run in a process that starts quickly."""

import multiprocessing
import os
import sys
import tempfile

import torch
import typer.main

from asyncrl.cli import app as cli
from asyncrl.config import load_config, override_rollout
from asyncrl.config.loading import env_settings, load_as
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.stages import STAGES

_context = multiprocessing.get_context("forkserver")


def parse(arguments):
    """Raises for a command, an option or a setting that there is not."""
    name, *rest = arguments
    given = typer.main.get_command(cli.app).commands[name].make_context(name, rest).params
    overrides = given.get("overrides") or []
    if given.get("address"):
        Learner(listen=given["address"])
    if name == "rollout":
        override_rollout(Rollout(), overrides)
    elif name == "grade":
        env_settings(given["kind"], overrides)
    elif name in STAGES:
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
            load_as(
                STAGES[name],
                file.name,
                ["model=any", "data=any", *["principles=['Any.']"] * (name == "constitutional"), *overrides],
            )
    elif overrides:
        load_config("arithmetic", overrides)
    return name


def start(arguments, cwd, log):
    _context.set_forkserver_preload(["asyncrl.learner.service", "asyncrl.rollout.worker"])
    process = _context.Process(target=_main, args=(list(map(str, arguments)), cwd, log))
    process.start()
    return process


def run(*arguments, cwd):
    """Gives the exit status, the output and the errors."""
    for old in cwd.glob("command.log*"):
        old.unlink()
    process = start(arguments, cwd, cwd / "command.log")
    try:
        process.join(200)
    finally:
        process.kill()
    return process.exitcode, (cwd / "command.log").read_text(), (cwd / "command.log.err").read_text()


def _main(arguments, cwd, log):
    os.chdir(cwd)
    for descriptor, path in ((1, log), (2, f"{log}.err")):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    sys.argv = ["asyncrl", *arguments]
    cli.main()
