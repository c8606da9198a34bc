"""The `asyncrl status` command."""

import asyncio
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import AsJson, require_learner_address
from asyncrl.monitoring.terminal import printable
from asyncrl.runtime.errors import UserError


def command(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run's folder.")] = None,
    address: Annotated[str | None, typer.Option("--learner", metavar="tcp://HOST:PORT", help="Ask it instead.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="A worker's key, with --learner.")] = None,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if the run is unhealthy.")] = False,
) -> None:
    """Show a run's progress, its workers, and what holds it back."""
    from asyncrl.cli.status import of_folder, of_learner
    from asyncrl.protocol.keys import WorkerKey

    if run and not (address or key):
        with redirect_stdout(sys.stderr):  # A warning about a damaged file must not end up in the JSON.
            status = of_folder(run)
    elif address and key and not run:
        require_learner_address(address)
        worker_key = WorkerKey.read(key)
        status = asyncio.run(of_learner(address, worker_key))
    else:
        raise UserError("Name a run's folder, or else both --learner and --key.")

    if as_json:
        fields = status.model_dump() | {"advice": status.advice}
        print(json.dumps(fields))
    else:
        text = "\n".join(status.lines())
        print(printable(text))
    if check and status.troubles:
        raise UserError(f"The run is unhealthy: {' '.join(status.troubles)}")
