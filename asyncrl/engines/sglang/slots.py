"""Which versions to keep on the server. No I/O.

An unload waits for the adapter's requests and holds up every load meanwhile, so only an idle version is ever chosen.
"""

from collections import Counter

from asyncrl.types import BASE_VERSION


class Slots:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.wanted: set[int] = set()
        self.resident: set[int] = set()
        self.users = Counter[int]()

    @property
    def latest(self) -> int:
        return max(self.wanted, default=BASE_VERSION)

    def has_room_for(self, version: int) -> bool:
        return version in self.resident or len(self.resident) < self._limit

    def spare(self, crowded: bool = False) -> int | None:
        """A version to unload. When room is short it may be one that is still wanted, and is then loaded again."""
        idle = {version for version in self.resident if not self.users[version]}
        return min(idle - self.wanted or (idle - {self.latest} if crowded else ()), default=None)
