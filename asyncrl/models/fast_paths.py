"""The fast paths of one loaded model. Each is used only after a trial has shown that it gives the plain path's results.

A fast path that fails is never dropped in silence: it is logged here, and the metrics count `FastPaths.failed`.
"""

import logging
from collections.abc import Callable
from enum import Enum

from asyncrl.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)


class FastPath(Enum):
    """Each value says what happens without the fast path."""

    PREFIX_TREES = "a group's prompt is computed again for each reply"
    GROUPED_EXPERTS = "each forward pass adds the adapter to a copy of every expert, which is slow"
    ROUTING_REPLAY = "there is no routing replay"
    FLEX_ATTENTION = "attention takes many calls in each layer, which is slow"
    FUSED_LAYERS = "each elementwise operation is a kernel of its own, which takes more time and memory"
    FUSED_LOGPROBS = "the logits are read several times, which is slow"
    MIXED_ADAPTERS = "each adapter's replies take a forward pass of their own"
    DECODE_GRAPHS = "the host launches each kernel of a decode step, which is slow"
    INT8_PRODUCTS = "the sampler is not quantised"


class FastPaths:
    """The set of fast paths that are on."""

    def __init__(self) -> None:
        self.failed: list[FastPath] = []
        self._on: set[FastPath] = set()

    def __contains__(self, path: FastPath) -> bool:
        return path in self._on

    def try_out(self, path: FastPath, trial: Callable[[], bool]) -> bool:
        """Switches the path on and runs its trial. Returns whether it passed, and so has stayed on."""
        self._on.add(path)
        try:
            if trial():
                return True
            cause = "its results differ from the plain path's"
        except UserError:
            raise
        except Exception as error:  # A model, a driver or another version of torch can break it in any way.
            log.debug("The trial of %s raised.", path.name, exc_info=True)
            cause = first_line(error)
        self.switch_off(path, f"failed its trial ({cause})")
        return False

    def switch_off(self, path: FastPath, reason: str) -> None:
        """Switches a path off for good. `reason` completes the sentence "The fast path ..."."""
        if path in self.failed:  # It can switch itself off during its trial.
            return
        self._on.remove(path)
        self.failed.append(path)
        log.warning("The fast path `%s` %s, so %s.", path.name.lower(), reason, path.value)
