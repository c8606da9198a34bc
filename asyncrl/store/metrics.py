"""metrics.jsonl: a line a step, in order, written once the step and any evaluation of it are both done."""

import json
from pathlib import Path

from asyncrl.files import write_atomically
from asyncrl.store.ledger import Ledger


class MetricsFile:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path, self._ledger = path, ledger
        self._written = -1

    def rebuild(self) -> None:
        self._written = -1
        write_atomically(self._path, self._new_lines())

    def append(self) -> None:
        with self._path.open("ab") as file:
            file.write(self._new_lines())

    def amend(self, step: int) -> None:
        """An evaluation has ended. The step's line is already out if the run turned out only later to end there."""
        self.rebuild() if step <= self._written else self.append()

    def _new_lines(self) -> bytes:
        evaluations = self._ledger.evaluations(after=self._written)
        start = [{"step": 0, "elapsed": 0.0}] if 0 in evaluations else []
        text = ""
        for line in (*start, *self._ledger.step_metrics(after=self._written)):
            if (evaluation := evaluations.get(int(line["step"]), {})) is None:
                break
            text += json.dumps(line | evaluation) + "\n"
            self._written = int(line["step"])
        return text.encode()
