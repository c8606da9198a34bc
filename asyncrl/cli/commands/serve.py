"""The `asyncrl serve` command."""

from typing import Annotated

import typer

from asyncrl.cli.arguments import RunOrAdapter
from asyncrl.cli.running import heavy_imports, serve
from asyncrl.runtime.process import STOP_SECONDS

_ADAPTER_HELP = "best, latest, live, base, a step or a PEFT folder. Default: best if there is one, or else latest."


def command(
    run: RunOrAdapter,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[rollout.KEY=VALUE]...")] = None,
    adapter: Annotated[str | None, typer.Option(help=_ADAPTER_HELP)] = None,
    env: Annotated[str | None, typer.Option(help="Whose system prompt, tools and limits. Default: the first.")] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in ASYNCRL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    runs_tools: Annotated[bool, typer.Option("--run-tools", help="Run the trained tools on the server.")] = False,
) -> None:
    """Serve the trained model with OpenAI's and Anthropic's APIs."""
    with heavy_imports():
        from asyncrl.cli.serve.command import ServeRequest, serve_run

    request = ServeRequest(run, overrides or [], adapter, env, host, port, runs_tools)
    serve(lambda stopping: serve_run(request, stopping.requested), STOP_SECONDS)
