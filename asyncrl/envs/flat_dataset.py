"""An `RLDataset` as a flat list of problems."""

import bisect
import hashlib
import json
from typing import Any

from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset
from asyncrl.types import Row


class FlatDataset:
    """Numbers an `RLDataset`'s problems across its batches. The learner ignores those batches, and forms its own."""

    def __init__(self, dataset: RLDataset, name: str) -> None:
        self._dataset = dataset
        self._name = name
        self._batch_starts = [0]
        source_hash = str(getattr(dataset, "source_hash", ""))
        digest = hashlib.sha256(source_hash.encode())
        for batch in range(len(dataset)):
            builders = dataset.get_batch(batch)
            self._batch_starts.append(self._batch_starts[-1] + len(builders))
            rows = [_as_row(builder) for builder in builders]
            digest.update(json.dumps(rows, sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()
        self.indices = range(self._batch_starts[-1])

    def where(self, index: int) -> str:
        return f"{self._name} problem {index}"

    def row(self, index: int) -> Row:
        return _as_row(self.builder(index))

    def builder(self, index: int) -> EnvGroupBuilder:
        """Returns a problem's builder. It is fetched anew each time, so that no attempt sees another's state."""
        batch = bisect.bisect_right(self._batch_starts, index) - 1
        return self._dataset.get_batch(batch)[index - self._batch_starts[batch]]


def _as_row(builder: EnvGroupBuilder) -> Row:
    """Returns the public JSON values of a builder's `problem` if that is a dict, or else of its attributes.

    These rows go into the fingerprint, so renaming such a key or attribute changes it.
    """
    problem = getattr(builder, "problem", None)
    fields = problem if isinstance(problem, dict) else getattr(builder, "__dict__", {})
    return {key: value for key, value in fields.items() if not str(key).startswith("_") and _is_json(value)}


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return True
