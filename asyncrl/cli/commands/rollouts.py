"""The `asyncrl rollouts` command."""

import json

from asyncrl.cli.arguments import Run


def command(run: Run) -> None:
    """Print a JSON line for each problem: its fate, its rewards and its replies."""
    from asyncrl.cli.report.rollouts import rollouts

    for line in rollouts(run):
        print(json.dumps(line))
