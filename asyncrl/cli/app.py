"""Assembles the `asyncrl` command. To add a command, write `commands/NAME.py` and list its name here."""

import importlib
import importlib.metadata
from typing import Annotated

import typer

from asyncrl.cli.running import exit_now, report_failure
from asyncrl.monitoring.terminal import say, start_logging

# In the order that `--help` lists them.
COMMANDS = (
    "train",
    "learner",
    "rollout",
    "sweep",
    "sft",
    "dpo",
    "reward-model",
    "offline",
    "feedback",
    "constitutional",
    "init",
    "keygen",
    "check",
    "grade",
    "sample",
    "serve",
    "tinker-server",
    "rollouts",
    "status",
    "control",
    "report",
    "eval",
    "export",
    "rollback",
)

app = typer.Typer(
    help="Asynchronous reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for name in COMMANDS:
    module = importlib.import_module(f"asyncrl.cli.commands.{name.replace('-', '_')}")
    app.command(name)(module.command)


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False) -> None:
    if version:
        say(f"asyncrl {importlib.metadata.version('asyncrl')}")
        raise typer.Exit


def main() -> None:
    """Runs the command that `sys.argv` names, and turns an error into a message and an exit status."""
    start_logging()
    try:
        app(prog_name="asyncrl")
    except Exception as error:
        exit_now(report_failure(error))
