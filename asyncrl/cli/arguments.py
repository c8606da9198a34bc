"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.config.services import Learner
from asyncrl.config.validation import validate
from asyncrl.monitoring.terminal import JSON_LOGS
from asyncrl.runtime.errors import UserError

ConfigOrRecipe = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or a recipe such as arithmetic.")]
ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.learning_rate=1e-4.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
RunOrAdapter = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or a PEFT folder.")]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", help=f"Write the output as lines of JSON, as {JSON_LOGS}=1 does.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def require_learner_address(address: str) -> None:
    """Raises unless the value of `--learner` is an address that a learner could listen on."""
    try:
        validate(Learner, {"listen": address})
    except UserError:
        raise UserError(f'--learner is "{address}". Write it as tcp://HOST:PORT.') from None
