"""Puts one training client's requests in order. It does no I/O, and has no clock."""

from typing import Generic, TypeVar

T = TypeVar("T")

_MAX_WAITING = 4096


class RequestOrder(Generic[T]):
    """Hands out requests by their `seq_id`, each once, in whatever order and however often they arrive."""

    def __init__(self, max_bytes: int) -> None:
        self.next_seq_id = 0
        """The request to run next. The SDK counts from 1, which leaves 0 for the client's creation."""
        self.waiting_bytes = 0
        self._max_bytes = max_bytes
        self._waiting: dict[int, tuple[T, int]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def has_seen(self, seq_id: int) -> bool:
        return seq_id < self.next_seq_id or seq_id in self._waiting

    def has_room_for(self, seq_id: int, size: int) -> bool:
        """The next request always has room, since all that wait may be waiting for it."""
        is_within_limits = self.waiting_bytes + size <= self._max_bytes and len(self) < _MAX_WAITING
        return is_within_limits or seq_id == self.next_seq_id

    def add(self, seq_id: int, size: int, request: T) -> None:
        assert not self.has_seen(seq_id)
        self._waiting[seq_id] = (request, size)
        self.waiting_bytes += size

    def pop(self) -> T | None:
        """Returns the next request, or None if it has not arrived."""
        if self.next_seq_id not in self._waiting:
            return None
        request, size = self._waiting.pop(self.next_seq_id)
        self.waiting_bytes -= size
        self.next_seq_id += 1
        return request

    def skip_missing(self) -> None:
        """Gives up on the requests before the first that is waiting. They never run, even if they still arrive."""
        self.next_seq_id = min(self._waiting)
