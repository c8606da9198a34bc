"""Does the work of one training client. `TrainingClient` and the Tinker server each put a queue in front of it."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import torch

from asyncrl.client.batches import Batch
from asyncrl.client.shared_trainer import SharedTrainer
from asyncrl.config.schema import Lora, Optimizer
from asyncrl.config.validation import validate
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.session.start import load_matching_adapter
from asyncrl.training.data import validate_data
from asyncrl.training.scored import to_scored_tokens
from asyncrl.types import AdamParams, Floats, TensorData
from asyncrl.weights.adapter import PEFT_CONFIG_FILE, WEIGHTS_FILE, Adapter

STATE_FILE = "state.safetensors"

LossOfLogprobs: TypeAlias = Callable[[list[torch.Tensor]], tuple[torch.Tensor, Mapping[str, float]]]


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The "logprobs" of each datum, and metrics that include "loss:sum"."""

    loss_fn_outputs: list[dict[str, TensorData]]
    metrics: dict[str, float]


def optimizer_settings(adam_params: Any) -> Optimizer:
    """Validates `AdamParams`, whether they are ours or Tinker's."""
    try:
        values = {field.name: getattr(adam_params, field.name) for field in fields(AdamParams)}
    except AttributeError:
        raise UserError(f"The only optimizer is Adam. Pass AdamParams, not {type(adam_params).__name__}.") from None
    values["max_grad_norm"] = values.pop("grad_clip_norm")
    return validate(Optimizer, values)


class AdapterTrainer:
    """One adapter on a `SharedTrainer`. Calls block, and only one may run at a time."""

    def __init__(self, shared: SharedTrainer, files: ModelFiles, lora: Lora, seed: int) -> None:
        self.files = files
        self.lora = AdapterSpec(files, lora).explicit_lora
        self._shared = shared
        self._number = shared.add(lora, seed)
        self._release = weakref.finalize(self, shared.release, self._number)
        self._backward_fault: str | None = None  # Why a backward pass failed since the last step.

    def forward(self, batch: Batch) -> ForwardBackwardOutput:
        """Computes the loss, and the logprob of every target token whether or not the loss has a term for it."""
        unmasked_data = [datum.with_inputs(mask=np.ones(datum.model_input.length)) for datum in batch.data]
        unmasked_data = validate_data(unmasked_data, (), self.files)
        with self._shared.turn(self._number) as trainer:
            logprobs_D = trainer.forward(unmasked_data)
        loss = batch.loss.terms(to_scored_tokens(batch.data, logprobs_D)).loss.sum().item() if batch.data else 0.0
        return _build_output(batch.joined(logprobs_D), loss)

    def forward_backward(self, batch: Batch) -> ForwardBackwardOutput:
        """Accumulates the gradient of the loss's sum. Logprobs are computed only where the loss has a term."""
        with self._spoiling_step_on_error(), self._shared.turn(self._number) as trainer:
            result = trainer.forward_backward(batch.data, batch.loss, 1.0)
        return _build_output(batch.joined(result.logprobs_D), result.loss)

    def forward_backward_custom(self, batch: Batch, loss_of: LossOfLogprobs) -> ForwardBackwardOutput:
        """Accumulates the gradient of `loss_of(logprobs)`, which returns a loss and its metrics.

        This takes two passes. The first computes the logprobs. The second is a cross-entropy whose weights are minus
        the loss's gradients with respect to them, which by the chain rule gives the same gradient for the adapter.
        The user's function runs between two turns, so it may call another client.
        """
        with self._spoiling_step_on_error():
            with self._shared.turn(self._number) as trainer:
                logprobs_D = batch.joined(trainer.forward(batch.data))
            leaves_D = [torch.tensor(logprobs, requires_grad=True) for logprobs in logprobs_D]
            value, metrics = loss_of(leaves_D)
            grads_D = [grads.numpy() for grads in torch.autograd.grad(value, leaves_D, materialize_grads=True)]
            if not value.isfinite() or not all(np.isfinite(grads).all() for grads in grads_D):
                raise UserError("The custom loss or its gradient is not finite.")
            weighted_data = []
            for datum, grads in zip(batch.data, batch.split(grads_D), strict=True):
                mask = (grads != 0) & datum.loss_fn_inputs["mask"]
                weighted_data.append(datum.with_inputs(weights=-grads, mask=mask))
            with self._shared.turn(self._number) as trainer:
                trainer.forward_backward(weighted_data, batch.loss, 1.0)
        return _build_output(logprobs_D, value.item(), **metrics)

    def spoil_step(self, reason: str) -> None:
        """Notes that a part of the batch is missing, so that the next step does not apply the rest."""
        self._backward_fault = self._backward_fault or reason

    def optim_step(self, settings: Optimizer) -> float:
        """Applies and clears the gradients, and returns their norm. After `spoil_step` it only clears, and raises."""
        with self._shared.turn(self._number) as trainer:
            if fault := self._backward_fault:
                self._backward_fault = None
                trainer.drop_gradients()
                raise UserError(f"The step was left out, because a backward pass before it failed: {fault}")
            norm = trainer.optim_step(settings, settings.learning_rate)
        if not math.isfinite(norm):
            raise UserError("The step was left out, because the loss or its gradient was not finite.")
        return norm

    def snapshot(self) -> Adapter:
        with self._shared.turn(self._number) as trainer:
            return trainer.snapshot()

    def checkpoint_files(self, *, with_optimizer: bool) -> dict[str, bytes]:
        """Returns the files of a PEFT folder by their names, and optionally the whole state beside them."""
        with self._shared.turn(self._number) as trainer:
            files = {STATE_FILE: trainer.save()} if with_optimizer else {}
            return files | {PEFT_CONFIG_FILE: trainer.peft_config.encode(), WEIGHTS_FILE: trainer.snapshot().data}

    def load(self, path: str, *, with_optimizer: bool) -> None:
        """Loads the adapter at `path`. It must be of the same model, and have the same shape."""
        stored = load_matching_adapter(path, self.files).without_reward_head()
        stored_lora = stored.lora(self.files)
        if stored_lora != self.lora:
            raise UserError(f"{path} has another shape ({stored_lora}). Use create_training_client_from_state.")
        state = self._read_state(path) if with_optimizer else None
        with self._shared.turn(self._number) as trainer:
            if state is None:
                trainer.start_from(stored.adapter)
            else:
                trainer.load(state)
        self._backward_fault = None  # Loading has discarded the gradients.

    def free(self) -> None:
        """Frees the adapter now. Otherwise that happens once this object is garbage-collected."""
        self._release()
        self._shared.free_released()

    def _read_state(self, path: str) -> bytes:
        """Returns a state that is known to fit. One that failed to load would leave several ranks out of sync."""
        file = Path(path, STATE_FILE).expanduser()
        try:
            with safetensors.safe_open(file, "numpy") as state:
                keys = [key for key in state.keys() if key.startswith("weight/")]  # noqa: SIM118 (it is no dict)
                shapes = sorted(tuple(state.get_slice(key).get_shape()) for key in keys)
            if shapes == sorted(AdapterSpec(self.files, self.lora).shapes.values()):
                return file.read_bytes()
        except (OSError, safetensors.SafetensorError):
            pass
        raise UserError(f"{path} has no readable optimizer state. Give a path that save_state returned.")

    @contextmanager
    def _spoiling_step_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.spoil_step(first_line(error))
            raise


def _build_output(logprobs_D: Sequence[Floats], loss: float, /, **metrics: float) -> ForwardBackwardOutput:
    loss_fn_outputs = [{"logprobs": TensorData(logprobs)} for logprobs in logprobs_D]
    return ForwardBackwardOutput(loss_fn_outputs, {"loss:sum": loss, **metrics})
