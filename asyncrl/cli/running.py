"""How a command runs: its imports, its event loop, its ranks, its output and its exit status."""

import asyncio
import gc
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NoReturn

from asyncrl.config.loading import load_as, pin_config
from asyncrl.config.services import Learner
from asyncrl.config.stages import StageConfig, WritingConfig
from asyncrl.monitoring.terminal import JSON_LOGS, say
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.heap import reuse_freed_memory
from asyncrl.runtime.open_files import raise_open_file_limit
from asyncrl.runtime.output import tolerate_lost_output
from asyncrl.runtime.process import CRASHED, STOP_SECONDS, SUPERVISED, Stopping, is_under_torchrun

# A stage gets long enough to finish its step. Otherwise the steps since its last checkpoint would be taken again.
_STAGE_STOP_SECONDS = 600
_INTERRUPTED = 130
_STDOUT = 1
_STDERR = 2


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Pauses the garbage collector while torch and transformers are imported, which saves a quarter of the time.

    What they create lives as long as the process, so it is also left out of every later collection.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def serve(
    service: Callable[[Stopping], Awaitable[int | None]], stop_seconds: float, is_resumable: bool = False
) -> NoReturn:
    """Runs `service` on an event loop, and exits with the status that it returns.

    After a signal, the service has `stop_seconds` to end.
    """

    async def run() -> NoReturn:
        stopping = Stopping(stop_seconds, is_resumable)
        try:
            status = await service(stopping)
        except Exception as error:
            status = report_failure(error)
        if stopping.interrupted:
            exit_now(_INTERRUPTED)
        exit_now(status or 0)

    reuse_freed_memory()
    raise_open_file_limit()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    main = loop.create_task(run())
    # sys.exit() in any task stops the loop. In a task of the user's it must fail only what awaits that task.
    while not main.done():
        with suppress(SystemExit):
            loop.run_until_complete(main)
    main.result()


def train_stage(schema: type[StageConfig], source: str, overrides: list[str] | None, json_logs: bool) -> NoReturn:
    """Runs `sft`, `dpo`, `reward-model` or `offline`."""
    choose_log_format(json_logs)
    config = load_as(schema, source, overrides or [])
    tolerate_lost_output()
    continue_as_rank_zero(source, config.learner, _STAGE_STOP_SECONDS)
    say(f"Loading {config.model}, and reading the data.", "dim")
    with heavy_imports():
        from asyncrl.stages.service import run_stage

    serve(lambda stopping: run_stage(config, stopping.requested), _STAGE_STOP_SECONDS, is_resumable=True)


def generate_data(schema: type[WritingConfig], source: str, overrides: list[str] | None) -> NoReturn:
    """Runs `feedback` or `constitutional`."""
    config = load_as(schema, source, overrides or [])
    with heavy_imports():
        from asyncrl.datagen.command import write

    serve(lambda stopping: write(config, stopping.requested), STOP_SECONDS)


def continue_as_rank_zero(source: str | None, settings: Learner, stop_seconds: float) -> None:
    """Returns only in the process that is to be rank 0.

    Under torchrun, the other ranks follow rank 0 until they exit. With `learner.ranks` above 1, this process becomes a
    supervisor that runs the same command as its child.
    """
    if is_under_torchrun():
        if os.environ["RANK"] == "0":
            return
        with heavy_imports():
            from asyncrl.session.ranks import serve_under_torchrun

        serve(lambda stopping: asyncio.to_thread(serve_under_torchrun, settings), stop_seconds, is_resumable=True)
    if settings.ranks > 1 and not os.environ.get(SUPERVISED):
        from asyncrl.cli.launch import supervise

        if source:
            pin_config(source)
        serve(lambda stopping: supervise(sys.argv[1:], settings.ranks, stopping, stop_seconds), 2 * stop_seconds)


def choose_log_format(json_logs: bool) -> None:
    """Applies `--json-logs` through the environment, so that child processes inherit it."""
    if json_logs:
        os.environ[JSON_LOGS] = "1"


def reserve_stdout() -> IO[str]:
    """Returns a file for the command's result, and sends whatever else is printed to stderr, such as by a reward."""
    result = os.fdopen(os.dup(_STDOUT), "w")
    os.dup2(_STDERR, _STDOUT)
    return result


def report_failure(error: Exception) -> int:
    """Prints a user's error as one message and any other with its traceback. Returns the exit status."""
    cause = first_cause(error)
    if isinstance(cause, UserError):
        say(str(cause), level="error")
        return 1
    details = "".join(traceback.format_exception(error)).rstrip()
    say(f"asyncrl crashed.\n{details}", level="error")
    return CRASHED


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, because one may be in a reward function that never returns."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
