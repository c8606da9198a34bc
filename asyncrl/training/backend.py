"""The interface of a trainer, which the learner, the stages and `TrainingClient` are written against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from asyncrl.config.schema import Lora, Optimizer
from asyncrl.training.loss import LossFunction
from asyncrl.types import Datum, Floats
from asyncrl.weights.adapter import Adapter

FIRST_ADAPTER = 0
"""The number of the adapter that a trainer is made with."""


@dataclass(frozen=True)
class BackwardResult:
    """What `forward_backward` measured. `entropy` and `clipped` are sums over the scored tokens."""

    loss: float
    logprobs_D: list[Floats]
    entropy: float
    clipped: int
    computed_tokens: int
    """Tokens that went through the model. Padding counts, and a shared prefix counts once."""
    replayed_routes: int = 0
    """The choices of experts, one for each computed token and layer, that were the sampler's."""
    changed_routes: int = 0
    """Those of them in which the learner's router would have chosen another set."""
    seconds: float = 0.0
    seconds_at_peak: float | None = None
    """How long the necessary operations would take at the device's peak rate, if that is known."""
    failed_fast_paths: int = 0
    """How many of the trainer's fast paths have failed so far."""


class TrainerBackend(Protocol):
    """Trains one LoRA adapter. `Trainer` does so on one device, and `DistributedTrainer` on several ranks.

    Calls block, and only one may run at a time. Logprobs come back as one array for each datum, as long as its
    model input, with zeros where its mask is off. A reward model returns its head's outputs in their place.
    """

    target_network: Adapter | None
    """Weights that an algorithm keeps beside the trained ones. The trainer only saves and loads them with its state."""

    @property
    def peft_config(self) -> str:
        """The text of the adapter's adapter_config.json."""

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        """Returns the logprobs under the current weights, or under the snapshot `weights`."""

    def forward_with_logits(self, data: Sequence[Datum], weights: Adapter) -> list[Floats]:
        """Returns two rows for each datum under the snapshot `weights`: its logprobs, and its targets' logits."""

    def forward_backward(self, data: Sequence[Datum], loss: LossFunction, denominator: float) -> BackwardResult:
        """Accumulates the gradient of the loss, summed over all scored tokens and divided by `denominator`."""

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        """Applies and clears the accumulated gradients, and returns their norm before clipping.

        If the norm or any loss since the last step was not finite, the update is skipped and the norm is not finite.
        """

    def drop_gradients(self) -> None:
        """Discards the accumulated gradients without applying them."""

    def snapshot(self, dtype: str = "float32") -> Adapter:
        """Returns a copy of the adapter's current weights."""

    def save(self) -> bytes:
        """Returns the weights and the optimizer's state as a safetensors file, which `load` takes."""

    def load(self, saved: bytes) -> None:
        """Restores the weights and the optimizer's state from what `save` returned, and discards the gradients."""

    def start_from(self, adapter: Adapter) -> None:
        """Takes the weights of an adapter that is known to fit, and resets the optimizer and the gradients.

        A reward head that the adapter lacks keeps its values.
        """


class MultiAdapterBackend(TrainerBackend, Protocol):
    """A trainer that holds several adapters on one copy of the base model. The other methods act on the selected one.

    Each adapter has its own rank, gradients and optimizer. Its linear targets must be among the first adapter's.
    """

    def add_adapter(self, number: int, lora: Lora, seed: int) -> None:
        """Adds a new adapter, whose initial values depend only on `lora` and `seed`."""

    def select_adapter(self, number: int) -> None:
        """Makes later calls act on this adapter."""

    def remove_adapter(self, number: int) -> None:
        """Frees an adapter. If it was the selected one, select another before any further call."""
