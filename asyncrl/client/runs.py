"""A whole run, started from Python. It is the command's own process, which stops in good order if this one ends."""

import json
import os
import socket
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
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.process import COMMAND, LIFELINE, ending
from asyncrl.store.folder import RunFolder


class Run(APIFuture[Path]):
    """Its result is its folder, once it has finished or been stopped."""

    def __init__(self, arguments: list[str], path: Path) -> None:
        super().__init__(Future())
        self.path, self._is_stopped = path, False
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*COMMAND, *arguments],
                env=os.environ | {LIFELINE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
            )
        self._future.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        """It ends its step and saves. The same `start_run` again resumes."""
        self._is_stopped = True
        self._process.terminate()

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        file = RunFolder(self.path).metrics
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def _watch(self) -> None:
        last = deque[str](maxlen=30)
        with self._lifeline, self._process:
            for line in self._process.stderr or ():
                sys.stderr.write(line)
                last.append(line)
        if (status := self._process.returncode) == 0 or (self._is_stopped and status < 0):
            self._future.set_result(self.path)
        else:
            self._future.set_exception(UserError(f"The run {ending(status)}. {''.join(last).strip()}"))


def start_run(config: str | Path, *overrides: str, stage: str | None = None) -> Run:
    """As `asyncrl train CONFIG key=value ...`, or as the command of the stage that is named here or in the file."""
    if (stage := stage or stage_of(read_tree(str(config), overrides)) or "rl") not in STAGES:
        raise UserError(f'There is no stage "{stage}". {suggestion(stage, STAGES)}')
    folder = Path(load_as(STAGES[stage], str(config), overrides).run_dir)
    return Run(["train" if stage == "rl" else stage, str(config), *overrides], folder)
