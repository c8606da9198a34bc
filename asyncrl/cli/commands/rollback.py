"""The `asyncrl rollback` command."""

from typing import Annotated

import typer

from asyncrl.cli.arguments import Run


def command(run: Run, step: Annotated[int | None, typer.Argument(metavar="[STEP]")] = None) -> None:
    """Take a stopped run back to an earlier checkpoint. Without a step, list its checkpoints."""
    from asyncrl.cli.rollback import list_checkpoints, roll_back

    if step is None:
        list_checkpoints(run)
    else:
        roll_back(run, step)
