"""Results that cost a model's or a grader's time, each kept as soon as it comes, under a hash of what it is for."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.store.metrics import json_line


def key_of(*subject: Any) -> str:
    return hashlib.sha256(json.dumps(subject, sort_keys=True, default=str).encode()).hexdigest()[:24]


class ResultCache:
    def __init__(self, path: Path) -> None:
        self._path, self.results = path, dict[str, Any]()
        data = path.read_bytes() if path.exists() else b""
        whole = data[: data.rfind(b"\n") + 1]
        if len(whole) < len(data):  # a crash left half a line
            os.truncate(path, len(whole))
        for line in whole.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self.results[entry["key"]] = entry["result"]

    def add(self, key: str, result: Any) -> None:
        with self._path.open("ab") as file:
            file.write(json_line({"key": key, "result": result}))
        self.results[key] = result
