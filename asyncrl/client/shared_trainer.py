"""Lets several clients take turns on one trainer, each with an adapter of its own."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.runtime.heap import return_freed_memory
from asyncrl.training.backend import FIRST_ADAPTER, MultiAdapterBackend, TrainerBackend
from asyncrl.training.rank_group import RankGroup


class FairLock:
    """A lock that threads get in the order in which they asked. With `threading.Lock`, a busy thread can keep it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue = deque[object]()

    @contextmanager
    def held(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._queue.append(ticket)
                self._changed.wait_for(lambda: self._queue[0] is ticket)
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()


class SharedTrainer:
    """One copy of a base model. A call waits for at most one call of each other adapter. Any thread may use it."""

    def __init__(self, trainer: MultiAdapterBackend, rank_group: RankGroup | None) -> None:
        self.fault: str | None = None
        """Why no call can run any more. Only a trainer with several ranks ever has a fault."""
        self._trainer = trainer
        self._rank_group = rank_group
        self._lock = FairLock()
        self._numbers = count(FIRST_ADAPTER + 1)
        self._selected = FIRST_ADAPTER
        self._released = deque([FIRST_ADAPTER])  # The first adapter only gave the model its LoRA layers.

    def add(self, lora: Lora, seed: int) -> int:
        """Adds an adapter, and returns its number."""
        with self._exclusively():
            number = next(self._numbers)
            self._trainer.add_adapter(number, lora, seed)
        return number

    @contextmanager
    def turn(self, number: int) -> Iterator[TrainerBackend]:
        """Waits for this adapter's turn, and yields the trainer with the adapter selected."""
        with self._exclusively():
            if self._selected != number:
                self._trainer.select_adapter(number)
                self._selected = number
                return_freed_memory()  # Adapters that last would otherwise leave ever more holes between them.
            yield self._trainer

    def release(self, number: int) -> None:
        """Marks an adapter to be freed at the next turn. It never blocks, so a finalizer may call it."""
        self._released.append(number)

    def free_released(self) -> None:
        """Frees the released adapters without waiting for someone's next call."""
        with self._exclusively():
            pass

    def close(self, reason: str) -> None:
        """Waits for the calls that have asked for a turn, and makes all later ones fail with `reason`."""
        with self._lock.held():
            self.fault = self.fault or reason

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock.held():
            if self.fault:
                raise UserError(self.fault)
            try:
                while self._released:
                    self._trainer.remove_adapter(self._released.popleft())
                yield
            except BaseException as error:
                if self._rank_group and self._rank_group.request_lock.locked():
                    self.fault = f"The ranks are out of sync, and must be started again: {first_line(error)}"
                raise
