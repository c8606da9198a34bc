"""An `RLDataset` as a flat list of problems."""

import bisect
import hashlib
import json
from typing import Any

from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset
from asyncrl.types import Row


class FlatDataset:
    """Its batches are only storage: the learner forms its own."""

    def __init__(self, dataset: RLDataset, name: str) -> None:
        self._dataset, self._name = dataset, name
        self._starts = [0]
        digest = hashlib.sha256(str(getattr(dataset, "source_hash", "")).encode())
        for batch in range(len(dataset)):
            builders = dataset.get_batch(batch)
            self._starts.append(self._starts[-1] + len(builders))
            digest.update(json.dumps([_describe(builder) for builder in builders], sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()
        self.indices = range(self._starts[-1])

    def where(self, index: int) -> str:
        return f"{self._name} problem {index}"

    def row(self, index: int) -> Row:
        return _describe(self.builder(index))

    def builder(self, index: int) -> EnvGroupBuilder:
        """Asked for anew each time, so that an attempt does not meet the state that another left."""
        batch = bisect.bisect_right(self._starts, index) - 1
        return self._dataset.get_batch(batch)[index - self._starts[batch]]


def _describe(builder: EnvGroupBuilder) -> Row:
    """Its `problem` if that is a row, or else its public attributes: as much of either as is plain data."""
    problem = getattr(builder, "problem", None)
    fields = problem if isinstance(problem, dict) else getattr(builder, "__dict__", {})
    return {key: value for key, value in fields.items() if not str(key).startswith("_") and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return True
