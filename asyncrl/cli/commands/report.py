"""The `asyncrl report` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Run
from asyncrl.monitoring.terminal import say


def command(
    run: Run,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, report.html in the run.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="FIRST-LAST", help="Transcripts only of these steps.")] = None,
    env: Annotated[str | None, typer.Option(help="Transcripts only of this environment.")] = None,
) -> None:
    """Write one HTML page, which works offline: curves, a timeline and transcripts."""
    from asyncrl.cli.report.page import write_report

    say(write_report(run, output, steps, env))
