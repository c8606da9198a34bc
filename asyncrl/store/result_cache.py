"""Caches results that cost a model's or a grader's time, so that an interrupted command need not repeat them."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.store.metrics import json_line


def key_of(*inputs: Any) -> str:
    """Returns a cache key: a hash of everything that a result depends on."""
    text = json.dumps(inputs, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class ResultCache:
    """A JSONL file of results by key. Each result is appended as soon as it arrives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.results: dict[str, Any] = {}
        data = path.read_bytes() if path.exists() else b""
        whole_lines = data[: data.rfind(b"\n") + 1]
        if len(whole_lines) < len(data):  # A crash left half a line.
            os.truncate(path, len(whole_lines))
        for line in whole_lines.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self.results[entry["key"]] = entry["result"]

    def add(self, key: str, result: Any) -> None:
        with self._path.open("ab") as file:
            file.write(json_line({"key": key, "result": result}))
        self.results[key] = result
