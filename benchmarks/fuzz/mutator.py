"""Changes bytes, and the values that JSON and MessagePack hold."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

MAX_INPUT_BYTES = 128 << 10
USUAL_INPUT_BYTES = 4096

_TOKEN = re.compile(rb"<[^<>]{1,20}>|\w+|.", re.DOTALL)
_NUMBERS = [0, 1, -1, 2, 255, 4097, 2**25, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, 2**64 - 1, 0.5, 1e308, -1e308]
_ODD_VALUES = [None, True, False, "", " ", "x", "\0", "\ud800", "²", "[", "9" * 5000, [], {}, [[]], [{}], [None], [""]]
_ODD_VALUES += [float("nan"), float("inf"), 10**400, "[" * 3000, '{"a":' * 1500, "[" + "-" * 7000 + "1]", *_NUMBERS]
_ODD_BYTES = [*(bytes([byte]) for byte in b"\0\xff\x80 \n\r\t\"'\\[]{}(),;:=-."), b"1e999", b"\\ud800", b"\xef\xbb\xbf"]


class Mutator:
    """Its changes depend only on the seed, unless it is given libFuzzer's own mutation as `guided`."""

    def __init__(self, seed: int, guided: Callable[[bytes, int], bytes] | None = None) -> None:
        self.random = random.Random(seed)
        self._guided = guided

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def change_bytes(self, data: bytes, donors: Sequence[bytes] = ()) -> bytes:
        """Returns `data` with one piece changed. A new piece may come from one of the `donors`."""
        start = self.random.randint(0, len(data))
        end = start + self.random.choice([0, 1, 1, 2, 4, 8, 16])
        if self.chance(0.02):
            return self._with_repetition(data)
        if self._guided and data and self.chance(0.4):
            return self._guided(data, len(data) + 64)
        if self.chance(0.05):
            return data[:start]
        donor = self.random.choice([data, *donors])
        offset = self.random.randint(0, len(donor))
        borrowed = donor[offset : offset + self.random.randint(1, 40)]
        piece = self.random.choice([b"", borrowed, self.random.choice(_ODD_BYTES), self.random.randbytes(end - start)])
        return data[:start] + piece + data[end:]

    def change_value(self, value: Any, donors: Sequence[Any] = ()) -> Any:
        """Returns `value` with one of its parts changed, dropped or repeated. It may change `value` in place."""
        root = [value]
        container, key = self.random.choice(list(_places(root)))
        old = container[key]
        if container is not root and self.chance(0.15):
            del container[key]
        elif donors and isinstance(old, dict) and self.chance(0.5):
            donor, name = self.random.choice(list(_places([self.random.choice(donors)])))
            old[str(name)] = donor[name]
        else:
            container[key] = self._replacement(old, donors)
        return root[0]

    def change_json(self, data: bytes, donors: Sequence[Any] = ()) -> bytes:
        """Returns changed JSON, which is usually still well formed."""
        if self.chance(0.1):
            return self.change_bytes(data)
        try:
            return json.dumps(self.change_value(json.loads(data), donors)).encode()
        except (ValueError, RecursionError):
            return self.change_bytes(data)

    def _with_repetition(self, data: bytes) -> bytes:
        """Repeats a few tokens many times, which shows deep recursion, and time that grows faster than the input."""
        tokens = _TOKEN.findall(data)
        start = self.random.randint(0, len(tokens))
        end = start + self.random.choice([0, 1, 1, 2, 3, 4, 6])
        piece = b"".join(tokens[start:end]) or self.random.choice(_ODD_BYTES)
        length = self.random.choice([1000, 5000, MAX_INPUT_BYTES // 2, MAX_INPUT_BYTES - USUAL_INPUT_BYTES])
        rest = [token for token in tokens[end:] if self.chance(0.8)]  # What closes the repeated piece may be lost.
        return b"".join([*tokens[:start], piece * (length // len(piece)), *rest])

    def _replacement(self, old: Any, donors: Sequence[Any]) -> Any:
        if self.chance(0.5):
            match old:
                case bytes():
                    return self.change_bytes(old)
                case str():
                    return self.change_bytes(old.encode(errors="replace")).decode(errors="replace")
                case int() | float():
                    return self.random.choice([*_NUMBERS, 10**400, old + 1, old - 1])
                case list():
                    return old + old[-1:] * (1000 if self.chance(0.02) else 1)
        if self.chance(0.1):
            for _ in range(self.random.choice([1, 1, 1, 150, 600])):
                old = [old]
            return old
        if donors and self.chance(0.4):
            donor, key = self.random.choice(list(_places([self.random.choice(donors)])))
            return donor[key]
        return self.random.choice(_ODD_VALUES)


def _places(root: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields the container and the key of every part of a value."""
    containers: list[Any] = [root]
    while containers:
        container = containers.pop()
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                containers.append(container[key])
