"""The `asyncrl export` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import RunOrAdapter
from asyncrl.cli.running import heavy_imports
from asyncrl.monitoring.terminal import say


def command(
    run: RunOrAdapter,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
    adapter: Annotated[str, typer.Option(help='"latest", "best", or the step of a checkpoint.')] = "latest",
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, with the adapter added in.")] = False,
    dtype: Annotated[str, typer.Option(help="Of a merged model: float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Write a PEFT folder or a merged model, with its tokenizer and a model card."""
    with heavy_imports():
        from asyncrl.cli.export.command import export

    say(export(run, folder, adapter, merge, dtype))
