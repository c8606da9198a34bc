"""`asyncrl grade`: score the completions in a file, with no model."""

import asyncio
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncrl.config.env import EnvConfig
from asyncrl.config.loading import env_settings
from asyncrl.data.datafile import DataFile
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.grading import Grader, as_typed
from asyncrl.images.rows import loaded
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Row

_AHEAD = 256  # rows that are under way


async def grade(kind: str, file: Path, overrides: Sequence[str]) -> int:
    """Gives 1 if any row could not be graded."""
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what a reward prints is no part of the result
        try:
            settings = env_settings(kind, overrides)
            data = DataFile(file, typed=not settings.text_cells)
            return await _grade(settings, data, lambda line: print(line, file=output, flush=True))
        except BrokenPipeError:
            os.dup2(2, output.fileno())
            return 0
        except UserError as error:
            raise UserError(as_typed(str(error))) from None


async def _grade(settings: EnvConfig, data: DataFile, write: Callable[[str], None]) -> int:
    grader, waiting = Grader(settings), deque[asyncio.Task[Row]]()
    total, failed = 0.0, 0
    async with grader.running(EngineProvider()), asyncio.TaskGroup() as tasks:
        began = time.monotonic()
        for index in data.indices:
            waiting.append(tasks.create_task(_graded(grader, data, index)))
            while waiting and (len(waiting) >= _AHEAD or index == data.indices[-1]):
                write(json.dumps(line := await waiting.popleft()))
                total, failed = total + (line["reward"] or 0), failed + (line["reward"] is None)
        seconds, scored = time.monotonic() - began, len(data.indices) - failed
    mean = f", with a mean reward of {total / scored:.4g}" if scored else ""
    print(
        f"Graded {scored} in {seconds:.1f} s{mean}." + f' {failed} failed: see "error".' * bool(failed), file=sys.stderr
    )
    return int(failed > 0)


async def _graded(grader: Grader, data: DataFile, index: int) -> Row:
    row: Row = {}
    try:
        row = data.row(index)
        if "completion" not in map(str.lower, row):
            raise ProblemError(f'no "completion" field (found: {", ".join(row)}).')
        completion = next(value for name, value in row.items() if name.lower() == "completion")
        if isinstance(completion, list | dict):
            raise ProblemError('"completion" is not text.')
        text = "" if completion is None else str(completion)
        problem = loaded(data.row(index), data.file_of(index).parent, grader.binding.settings.image_fields, False)
        reward, metrics = await grader(text, problem, row.get("truncated") is True)
        return row | {"reward": reward, "metrics": metrics}
    except Exception as error:
        return row | {"reward": None, "error": as_typed(f"{data.where(index)}: {grader.binding.explain(error)}")}
