"""How a command runs: its event loop, its ranks, its output and its exit status."""

import asyncio
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from asyncrl.config.loading import load_as
from asyncrl.config.services import Learner
from asyncrl.config.stages import StageConfig
from asyncrl.monitoring.terminal import JSON_LOGS, say
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.files import tolerate_lost_output
from asyncrl.runtime.heap import reuse_freed_memory
from asyncrl.runtime.process import CRASHED, SUPERVISED, Stopping, is_under_torchrun

_STAGE_STOP_SECONDS = 600  # for its step to end: the steps since a checkpoint would have to be taken again


def serve(service: Callable[[Stopping], Awaitable[int | None]], stop_seconds: float) -> NoReturn:
    async def run() -> NoReturn:
        stopping = Stopping(stop_seconds)
        try:
            status = await service(stopping)
        except Exception as error:
            status = report_failure(error)
        exit_now(130 if stopping.interrupted else status or 0)

    reuse_freed_memory()
    asyncio.run(run())


def train_stage(schema: type[StageConfig], source: str, overrides: list[str] | None, json_logs: bool) -> None:
    choose_output(json_logs)
    config = load_as(schema, source, overrides or [])
    tolerate_lost_output()
    part_from_other_ranks(config.learner, _STAGE_STOP_SECONDS)
    say(f"Loading {config.model}, and reading the data.", "dim")
    from asyncrl.stages.service import run_stage

    serve(lambda stopping: run_stage(config, stopping.requested), _STAGE_STOP_SECONDS)


def part_from_other_ranks(settings: Learner, stop_seconds: float) -> None:
    """Returns only in the process that is to be rank 0."""
    if is_under_torchrun() and os.environ["RANK"] != "0":
        from asyncrl.session.ranks import follow_under_torchrun

        serve(lambda stopping: asyncio.to_thread(follow_under_torchrun, settings), stop_seconds)
    if settings.ranks > 1 and not (is_under_torchrun() or os.environ.get(SUPERVISED)):
        from asyncrl.cli.launch import supervise

        serve(lambda stopping: supervise(sys.argv[1:], settings.ranks, stopping, stop_seconds), 2 * stop_seconds)


def choose_output(json_logs: bool) -> None:
    if json_logs:
        os.environ[JSON_LOGS] = "1"


def report_failure(error: Exception) -> int:
    if isinstance(cause := first_cause(error), UserError):
        say(str(cause), level="error")
        return 1
    say("asyncrl crashed.\n" + "".join(traceback.format_exception(error)).rstrip(), level="error")
    return CRASHED


def exit_now(status: int) -> NoReturn:
    """Without waiting for threads: one may be in a reward function that never returns."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
