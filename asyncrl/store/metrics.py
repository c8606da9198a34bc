"""metrics.jsonl: a line a step, in order, written once the step and any evaluation of it are both done."""

import json
import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from asyncrl.runtime.files import write_atomically
from asyncrl.store.ledger import Ledger
from asyncrl.store.schema import FORMAT_VERSION


class MetricsFile:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path, self._ledger = path, ledger
        self._written = -1

    def rebuild(self) -> None:
        self._written = -1
        write_atomically(self._path, self._new_lines())

    def append(self) -> None:
        if not self._path.exists():
            return self.rebuild()
        size = self._path.stat().st_size
        try:
            with self._path.open("ab") as file:
                file.write(self._new_lines())
        except OSError:
            os.truncate(self._path, size)  # so that a full disk leaves no half line
            raise

    def amend(self, step: int) -> None:
        """An evaluation has ended. The step's line is already out if the run turned out only later to end there."""
        self.rebuild() if step <= self._written else self.append()

    def _new_lines(self) -> bytes:
        evaluations = self._ledger.evaluations(after=self._written)
        start = [{"step": 0, "elapsed": 0.0}] if 0 in evaluations else []
        lines = []
        for line in chain(start, self._ledger.step_metrics(after=self._written)):
            if (evaluation := evaluations.get(int(line["step"]), {})) is None:
                break
            lines.append(json_line(line | evaluation))
            self._written = int(line["step"])
        return b"".join(lines)


def write_changes(path: Path, ledger: Ledger) -> None:
    if changes := ledger.changes():
        write_atomically(path, b"".join(map(json_line, changes)))


def json_line(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({**fields, "format": FORMAT_VERSION}).encode() + b"\n"
