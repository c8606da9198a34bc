"""The `asyncrl eval` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import AsJson, Overrides
from asyncrl.cli.running import heavy_imports, serve
from asyncrl.runtime.process import STOP_SECONDS

_ADAPTER_HELP = (
    'A PEFT folder, a run\'s folder, "base" or "start"; or of the run that is named, "latest", "best" or a step. '
    "By default a run's latest, or where a config starts."
)


def command(
    source: Annotated[str, typer.Argument(metavar="RUN|CONFIG", help="Whose model and environments to use.")],
    overrides: Overrides = None,
    adapter: Annotated[str | None, typer.Option(help=_ADAPTER_HELP)] = None,
    against: Annotated[str | None, typer.Option(help="A second one, for a paired comparison.")] = None,
    env: Annotated[list[str] | None, typer.Option(help="By default, all that have held-out problems.")] = None,
    samples: Annotated[int, typer.Option("--samples", "-n", min=1, help="For each problem.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="By default eval's; for -n above 1, sampling's.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many problems.")] = None,
    pass_at: Annotated[float, typer.Option(help='The reward, or its part "correct", that is a pass.')] = 1.0,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a JSON line for each sample.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure an adapter or the base model on held-out problems, or compare two."""
    with heavy_imports():
        from asyncrl.cli.evaluate.command import EvalRequest, evaluate

    request = EvalRequest(
        source=source,
        overrides=overrides or [],
        adapter=adapter,
        against=against,
        envs=env or [],
        samples=samples,
        temperature=temperature,
        limit=limit,
        pass_threshold=pass_at,
        output=output,
    )
    serve(lambda stopping: evaluate(request, as_json, stopping.requested), STOP_SECONDS / 2)
