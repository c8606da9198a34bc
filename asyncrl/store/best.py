"""Keeps best/: the adapter that did best on held-out data, as a PEFT folder with its evaluation beside it."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.runtime.files import recover_folder, replace_folder, write_atomically
from asyncrl.store.folder import RunFolder
from asyncrl.store.metrics import json_line
from asyncrl.weights.adapter import Adapter, DamagedAdapter, read_peft_folder, write_checksummed_peft_folder
from asyncrl.weights.peft_config import read_any_peft_config

log = logging.getLogger(__name__)

_EVALUATION_FILE = "evaluation.json"
_REQUIRED_FIELDS = {"step", "eval_test", "eval_problems"}
# Two evaluations are comparable if one scored at least this share of the other's problems. Once many problems have
# failed, the mean over the rest says little.
_COMPARABLE_SHARE = 0.9


class Best:
    """A run's best/ folder. It is replaced as a whole, so the weights and their evaluation always belong together."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = folder.best
        self._new = folder.path / ".best.new"
        self._old = folder.path / ".best.old"
        recover_folder(self._path, self._old)

    def record(self) -> dict[str, Any] | None:
        """Returns the best adapter's step and evaluation metrics, or None if there is no readable record."""
        try:
            return read_evaluation(self._path)
        except DamagedAdapter:
            return None

    def set_aside_if_damaged(self) -> bool:
        """Moves best/ into set-aside/ if one of its files is damaged, and returns whether it did."""
        if not self._path.exists():
            return False
        try:
            read_evaluation(self._path)
            read_any_peft_config(self._path)
            read_peft_folder(self._path)
        except DamagedAdapter as error:
            destination = self._path.rename(self._folder.place_aside("best"))
            log.warning("%s So that folder is now %s, and best/ is chosen anew.", error.fault, destination)
            return True
        return False

    def offer(self, step: int, metrics: Mapping[str, Any], adapter: Adapter, peft_config: str) -> None:
        """Keeps this adapter if it is the first, if it beats the best so far, or if the evaluation has changed."""
        if eval_score(metrics) is None:
            return
        best = self.record()
        if best is None:
            self.set_aside_if_damaged()
        elif best["eval_test"] != metrics["eval_test"]:
            self.set_aside("the evaluation has changed")
        elif not _is_better(metrics, best):
            return
        write_checksummed_peft_folder(self._new, adapter, peft_config)
        write_atomically(self._new / _EVALUATION_FILE, json_line({"step": step, **metrics}))
        replace_folder(self._path, self._new, self._old)

    def set_aside(self, why: str) -> None:
        """Moves best/ into set-aside/, and logs the reason."""
        destination = self._path.rename(self._folder.place_aside("best"))
        log.info("The best adapter so far is now in %s, because %s.", destination, why)


def read_evaluation(best: Path) -> dict[str, Any]:
    """Returns the step and the evaluation metrics of the adapter in a best/ folder."""
    file = best / _EVALUATION_FILE
    try:
        evaluation = json.loads(file.read_bytes())
    except OSError as error:
        raise DamagedAdapter(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError:
        evaluation = None
    if not (isinstance(evaluation, dict) and evaluation.keys() >= _REQUIRED_FIELDS):
        raise DamagedAdapter(f"{file} is damaged.")
    return evaluation


def eval_score(evaluation: Mapping[str, Any] | None) -> Any:
    """Returns an evaluation's reward or negated loss, so that higher is better, or None if it has no result."""
    if not evaluation:
        return None
    loss = evaluation.get("eval_loss")
    return evaluation.get("eval_reward") if loss is None else -loss


def _is_better(new: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
    """Compares the scores, and at equal scores the KLs to a teacher.

    If the evaluations are not comparable, the one that scored more problems wins.
    """
    fewer, more = sorted([new["eval_problems"], best["eval_problems"]])
    if fewer < _COMPARABLE_SHARE * more:
        return bool(new["eval_problems"] > best["eval_problems"])
    if eval_score(new) == eval_score(best):
        return bool(new.get("eval_teacher_kl", math.inf) < best.get("eval_teacher_kl", math.inf))
    return bool(eval_score(new) > eval_score(best))
