"""The `asyncrl rollout` command."""

import importlib
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import JsonLogs, require_learner_address
from asyncrl.cli.running import choose_log_format, heavy_imports, serve
from asyncrl.config import override_rollout
from asyncrl.config.services import Rollout
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.output import tolerate_lost_output
from asyncrl.runtime.process import ADDRESS_FOLLOWS, STOP_SECONDS, Stopping


def command(
    address: Annotated[str, typer.Option("--learner", metavar="tcp://HOST:PORT", help="Where the learner listens.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="The worker.key from the learner's run folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[rollout.KEY=VALUE]...")] = None,
    json_logs: JsonLogs = False,
) -> None:
    """Run a worker, which samples and scores episodes for a learner."""
    from asyncrl.protocol.keys import WorkerKey

    choose_log_format(json_logs)
    if address == ADDRESS_FOLLOWS:
        # `train` starts its workers before the learner listens, so that all of them import at the same time.
        with heavy_imports():
            importlib.import_module("asyncrl.rollout.worker")
        address = sys.stdin.read()
        if not address:  # The launcher has ended.
            return
    require_learner_address(address)
    override_rollout(Rollout(), overrides or [])  # This reports a bad setting before any wait.
    tolerate_lost_output()
    worker_key = WorkerKey.await_file(key)
    say(f"Joining {address}.", "dim")
    with heavy_imports():
        from asyncrl.rollout.worker import run_worker

    def work(stopping: Stopping) -> Awaitable[None]:
        return run_worker(address, worker_key, overrides or [], stopping.requested, stopping.tell_launcher)

    serve(work, STOP_SECONDS / 2, is_resumable=True)
