"""The `asyncrl tinker-server` command."""

import importlib.util
from typing import Annotated

import typer

from asyncrl.cli.arguments import JsonLogs
from asyncrl.cli.running import choose_log_format, continue_as_rank_zero, heavy_imports, serve
from asyncrl.config.tinker import load_tinker_config
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.output import tolerate_lost_output

_SETTINGS_HELP = "Settings, such as run_dir=runs/tinker or tinker.max_adapters=16."
_STOP_SECONDS = 600  # Each client's request in progress ends, and its unsaved steps are saved.


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the hub, or a folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=_SETTINGS_HELP)] = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 means every address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    json_logs: JsonLogs = False,
) -> None:
    """Serve Tinker's API, so that its SDK and its Cookbook train on this machine."""
    choose_log_format(json_logs)
    if not all(map(importlib.util.find_spec, ("tinker", "pyrage"))):
        raise UserError("The Tinker server is an extra. In asyncrl's folder run: pip install '.[tinker]'")
    config = load_tinker_config(model, overrides or [])
    tolerate_lost_output()
    continue_as_rank_zero(None, config.learner, _STOP_SECONDS)
    with heavy_imports():
        from asyncrl.tinker_server.service import run_server

    serve(lambda stopping: run_server(config, host, port, stopping.requested), _STOP_SECONDS)
