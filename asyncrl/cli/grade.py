"""Scores the completions in a file for `asyncrl grade`, with no model."""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from asyncrl.cli.running import reserve_stdout
from asyncrl.config.env import EnvConfig
from asyncrl.config.loading import env_settings
from asyncrl.data.datafile import DataFile
from asyncrl.data.rows import values_named
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.grading import Grader, as_typed
from asyncrl.images.rows import loaded
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.tasks import map_bounded
from asyncrl.types import Row

_CONCURRENT_ROWS = 256


@dataclass
class _ResultWriter:
    """Prints each graded row as a line of JSON, and keeps the totals."""

    output: IO[str]
    scored: int = 0
    failed: int = 0
    reward_sum: float = 0.0

    def write(self, row: Row) -> None:
        print(json.dumps(row), file=self.output, flush=True)
        if row["reward"] is None:
            self.failed += 1
        else:
            self.scored += 1
            self.reward_sum += row["reward"]

    def summary(self, seconds: float) -> str:
        mean = f", with a mean reward of {self.reward_sum / self.scored:.4g}" if self.scored else ""
        failures = f' {self.failed} failed: see "error".' if self.failed else ""
        return f"Graded {self.scored} in {seconds:.1f} s{mean}.{failures}"


async def grade(kind: str, file: Path, overrides: Sequence[str]) -> int:
    """Prints each row with its reward, in the file's order. Returns the exit status: 1 if any row failed."""
    with reserve_stdout() as output:
        writer = _ResultWriter(output)
        try:
            settings = env_settings(kind, overrides)
            data = DataFile(file, typed=not settings.text_cells)
            await _grade_rows(settings, data, writer)
        except BrokenPipeError:  # A reader such as `head` has had enough.
            os.dup2(2, output.fileno())  # Closing the file would otherwise fail in the same way.
            return 0
        except UserError as error:
            raise UserError(as_typed(str(error))) from None
    return 1 if writer.failed else 0


async def _grade_rows(settings: EnvConfig, data: DataFile, writer: _ResultWriter) -> None:
    grader = Grader(settings)
    async with grader.running(EngineProvider()):
        started_at = time.monotonic()
        grade_row = partial(_grade_row, grader, data)
        await map_bounded(grade_row, data.indices, limit=_CONCURRENT_ROWS, on_result=writer.write)
        seconds = time.monotonic() - started_at
    print(writer.summary(seconds), file=sys.stderr)


async def _grade_row(grader: Grader, data: DataFile, index: int) -> Row:
    """Returns the row with its reward and metrics, or else with a reward of None and the error."""
    row: Row = {}
    try:
        row = data.row(index)
        completion = _completion_in(row)
        # The reward gets a copy of its own, so that it cannot change the row that is printed.
        problem = loaded(data.row(index), data.file_of(index).parent, grader.binding.settings.image_fields, False)
        reward, metrics = await grader(completion, problem, row.get("truncated") is True)
    except Exception as error:
        message = as_typed(f"{data.where(index)}: {grader.binding.explain(error)}")
        return row | {"reward": None, "error": message}
    return row | {"reward": reward, "metrics": metrics}


def _completion_in(row: Row) -> str:
    values = values_named(row, "completion")
    if not values:
        raise ProblemError(f'no "completion" field (found: {", ".join(row)}).')
    completion = values[0]
    if isinstance(completion, list | dict):
        raise ProblemError('"completion" is not text.')
    return "" if completion is None else str(completion)
