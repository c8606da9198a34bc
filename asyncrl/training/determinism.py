"""Makes a pass on a GPU give the same bits every time, so that a recorded step can be replayed.

By default several CUDA kernels add their terms in whichever order their threads finish. torch's switch for that covers
the whole process, and refuses some operators. So it is on only during a pass, and the user's own code is not affected.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.utils.deterministic

from asyncrl.runtime.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFUSAL = "does not have a deterministic implementation"


class Determinism:
    """Runs one trainer's passes. A CPU's kernels are deterministic as they are.

    A sharded rank cannot start a pass again, so there torch only warns of an operator, and does not refuse it.
    """

    def __init__(self, device: torch.device, is_sharded: bool = False) -> None:
        self._only_warns = is_sharded
        self._is_needed = device.type == "cuda"

    def run(self, compute: Callable[[], T]) -> T:
        """Returns `compute()`. If torch refuses an operator of the model, it warns and does without the switch."""
        if not self._is_needed:
            return compute()
        try:
            with _SWITCH.held(self._only_warns):
                return compute()
        except RuntimeError as error:
            if _REFUSAL not in str(error):
                raise
            log.warning("A step that is replayed after a crash may differ by rounding: %s", first_line(error))
        self._is_needed = False
        return compute()


class _SharedSwitch:
    """Keeps torch's switch on for as long as any thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._restore = ExitStack()

    @contextmanager
    def held(self, only_warns: bool) -> Iterator[None]:
        with self._lock:
            if self._holders == 0:
                self._restore.enter_context(_deterministic_algorithms(only_warns))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0:
                    self._restore.close()


@contextmanager
def _deterministic_algorithms(only_warns: bool) -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled_memory = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=only_warns)
    settings.fill_uninitialized_memory = False  # It would write every new tensor twice.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = filled_memory


_SWITCH = _SharedSwitch()
