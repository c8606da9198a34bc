"""Starts a whole run from Python. The run is a child process, which saves and stops if this process ends."""

import io
import json
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from asyncrl.client.futures import APIFuture
from asyncrl.config.loading import load_as, read_tree, stage_of
from asyncrl.config.stages import STAGES
from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.process import COMMAND, ending
from asyncrl.store.folder import RunFolder

_ERROR_LINES = 30  # How much of a failed run's stderr its error quotes.


class Run(APIFuture[Path]):
    """A run that `start_run` started. Its result is the run folder, once the run has finished or been stopped."""

    def __init__(self, arguments: list[str], path: Path) -> None:
        super().__init__(Future())
        self.path = path
        self._is_stopped = False
        self._process = ChildProcess([*COMMAND, *arguments], stderr=subprocess.PIPE)
        self._future.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        """Asks the run to finish its step, save and exit. Calling `start_run` with the same arguments resumes it."""
        self._is_stopped = True
        self._process.request_stop()

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the lines that the run has written to metrics.jsonl so far."""
        file = RunFolder(self.path).metrics
        if not file.exists():
            return []
        complete_lines = file.read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def _watch(self) -> None:
        """Copies the run's stderr to ours, and settles the result when the run exits."""
        assert self._process.stderr
        last_lines = deque[str](maxlen=_ERROR_LINES)
        with self._process, io.TextIOWrapper(self._process.stderr, errors="replace") as stderr:
            for line in stderr:
                sys.stderr.write(line)
                last_lines.append(line)
            status = self._process.wait()
        # A run that is stopped while it is still importing dies of the signal.
        if status == 0 or (self._is_stopped and status < 0):
            self._future.set_result(self.path)
        else:
            output = "".join(last_lines).strip()
            self._future.set_exception(UserError(f"The run {ending(status)}. {output}"))


def start_run(config: str | Path, *overrides: str, stage: str | None = None) -> Run:
    """Starts `asyncrl train CONFIG key=value ...`, or the command of the stage that `stage` or the config names."""
    source = str(config)
    stage = stage or stage_of(read_tree(source, overrides)) or "rl"
    if stage not in STAGES:
        raise UserError(f'There is no stage "{stage}". {suggestion(stage, STAGES)}')
    settings = load_as(STAGES[stage], source, overrides)
    command = "train" if stage == "rl" else stage
    return Run([command, source, *overrides], Path(settings.run_dir))
