"""best/: the adapter that did best on held-out data, as a PEFT folder with its evaluation beside it."""

import json
import logging
import shutil
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from asyncrl.runtime.files import write_atomically
from asyncrl.store.folder import RunFolder
from asyncrl.store.metrics import json_line
from asyncrl.weights.adapter import Adapter, write_peft_folder

log = logging.getLogger(__name__)

_RECORD = "evaluation.json"
_COMPARABLE = 0.9  # a mean over the problems that did not fail says little once many did


class Best:
    """The folder is swapped whole, so the weights and their record always belong together."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.best
        self._new, self._old = folder.path / ".best.new", folder.path / ".best.old"
        if self._old.exists() and not self._path.exists():  # a crash came in the middle of a swap
            self._old.rename(self._path)

    def record(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self._path / _RECORD).read_bytes()))
        except (OSError, ValueError):
            return None

    def offer(self, step: int, metrics: Mapping[str, Any], adapter: Adapter, peft_config: str) -> None:
        if eval_score(metrics) is None:
            return
        if (best := self.record()) and best["eval_test"] != metrics["eval_test"]:
            self.set_aside("the evaluation has changed")
        elif best and not _is_better(metrics, best):
            return
        write_peft_folder(self._new, adapter, peft_config)
        write_atomically(self._new / _RECORD, json_line({"step": step, **metrics}))
        shutil.rmtree(self._old, ignore_errors=True)
        if self._path.exists():
            self._path.rename(self._old)
        self._new.rename(self._path)
        shutil.rmtree(self._old, ignore_errors=True)

    def set_aside(self, why: str) -> None:
        place = self._path.rename(self._folder.place_aside("best"))
        log.info("The best adapter so far is now in %s, because %s.", place, why)


def eval_score(evaluation: Mapping[str, Any] | None) -> Any:
    """The higher the better, and None if it has no result."""
    loss = (evaluation := evaluation or {}).get("eval_loss")
    return evaluation.get("eval_reward") if loss is None else -loss


def _is_better(new: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    fewer, more = sorted([new["eval_problems"], best["eval_problems"]])
    measure = eval_score if fewer >= _COMPARABLE * more else itemgetter("eval_problems")
    return bool(measure(new) > measure(best))
