"""Training one adapter. Calls return at once, and take effect in the order that they were made."""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from asyncrl.algorithms.losses import LOSSES, make_loss
from asyncrl.client.engines import Engines
from asyncrl.client.futures import APIFuture, Ready, in_a_thread, queued
from asyncrl.client.sampling import SamplingClient
from asyncrl.client.states import open_weights, read_state, write_state
from asyncrl.config import schema
from asyncrl.config.validation import validate
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.training.data import checked
from asyncrl.training.loss import Loss
from asyncrl.training.scored import as_scored
from asyncrl.training.supervised import CROSS_ENTROPY
from asyncrl.training.trainer import Trainer
from asyncrl.types import AdamParams, Datum, Floats, TensorData

T = TypeVar("T")

Options: TypeAlias = Mapping[str, float] | None
CustomLoss: TypeAlias = Callable[[list[Datum], list[torch.Tensor]], tuple[torch.Tensor, Mapping[str, float]]]


@dataclass(frozen=True)
class ForwardBackwardOutput:
    loss_fn_outputs: list[dict[str, TensorData]]
    metrics: dict[str, float]


@dataclass(frozen=True)
class OptimStepResponse:
    metrics: dict[str, float]


@dataclass(frozen=True)
class SaveWeightsResponse:
    path: str


class TrainingClient(Ready):
    def __init__(self, trainer: Trainer, files: ModelFiles, lora: schema.Lora, engines: Engines, folder: Path) -> None:
        self._trainer, self._files, self._lora, self._engines, self._folder = trainer, files, lora, engines, folder
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._lost: Exception | None = None  # a backward pass that failed since the last step

    def forward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Options = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """The loss, and the logprob of every target token."""
        loss, needed = _named(loss_fn, loss_fn_config)
        counted = checked(data, needed, self._files)
        everything = checked([d.with_inputs(mask=np.ones(d.model_input.length)) for d in counted], (), self._files)

        def run() -> ForwardBackwardOutput:
            logprobs_D = self._trainer.forward(everything)
            return _output(logprobs_D, loss.terms(as_scored(counted, logprobs_D)).loss.sum().item() if counted else 0.0)

        return self._submit(run)

    def forward_backward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Options = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Adds the gradient of the loss's sum. Logprobs are computed only where the loss has a term."""
        loss, needed = _named(loss_fn, loss_fn_config)
        counted, read = checked(data, needed, self._files), {"target_tokens", "mask", "sequence_ratio_mask", *needed}
        if strays := {name for datum in data for name in datum.loss_fn_inputs} - read:
            raise UserError(f'{loss_fn} does not read "{min(strays)}". Remove it. A "mask" chooses the tokens.')

        def run() -> ForwardBackwardOutput:
            backward = self._trainer.forward_backward(counted, loss, 1.0)
            return _output(backward.logprobs_D, backward.loss)

        return self._submit(self._noting_failure, run)

    def forward_backward_custom(self, data: Sequence[Datum], loss_fn: CustomLoss) -> APIFuture[ForwardBackwardOutput]:
        """`loss_fn(data, logprobs)` gives a loss and metrics. Its slopes become the weights of a second pass."""
        given, scored = list(data), checked(data, (), self._files)

        def run() -> ForwardBackwardOutput:
            logprobs_D = self._trainer.forward(scored)
            leaves_D = [torch.tensor(each, requires_grad=True) for each in logprobs_D]
            value, metrics = loss_fn(given, leaves_D)
            slopes_D = [s.numpy() for s in torch.autograd.grad(value, leaves_D, materialize_grads=True)]
            if not (value.isfinite() and all(np.isfinite(each).all() for each in slopes_D)):
                raise UserError("The custom loss or its gradient is not finite.")
            weighted = [
                datum.with_inputs(weights=-grads, mask=(grads != 0) & datum.loss_fn_inputs["mask"])
                for datum, grads in zip(scored, slopes_D, strict=True)
            ]
            self._trainer.forward_backward(weighted, CROSS_ENTROPY, 1.0)
            return _output(logprobs_D, value.item(), **metrics)

        return self._submit(self._noting_failure, run)

    def optim_step(self, adam_params: AdamParams) -> APIFuture[OptimStepResponse]:
        """Applies and clears the gradients. After a backward pass that failed it only clears them, and raises."""
        fields = asdict(adam_params)
        settings = validate(schema.Optimizer, {"max_grad_norm": fields.pop("grad_clip_norm"), **fields})

        def run() -> OptimStepResponse:
            lost, self._lost = self._lost, None
            if lost:
                self._trainer.drop_gradients()
                raise UserError(f"The step was left out, because a backward pass before it failed: {lost}") from lost
            if not math.isfinite(norm := self._trainer.optim_step(settings, settings.learning_rate)):
                raise UserError("The step was left out, because the loss or its gradient was not finite.")
            return OptimStepResponse({"grad_norm": norm})

        return self._submit(run)

    def save_state(
        self, name: str, ttl_seconds: int | None = None, overwrite: bool = False
    ) -> APIFuture[SaveWeightsResponse]:
        """A PEFT folder with Adam's state beside the weights. Nothing expires."""
        return self._submit(self._save, self._path("weights", name), True, overwrite)

    def save_weights_for_sampler(self, name: str, ttl_seconds: int | None = None) -> APIFuture[SaveWeightsResponse]:
        return self._submit(self._save, self._path("sampler_weights", name), False, True)

    def load_state(self, path: str) -> APIFuture[None]:
        """The weights of any adapter of this shape. Adam begins anew."""
        return self._submit(self._load, path, False)

    def load_state_with_optimizer(self, path: str) -> APIFuture[None]:
        return self._submit(self._load, path, True)

    def save_weights_and_get_sampling_client(self, name: str | None = None) -> SamplingClient:
        """Of the weights after the calls so far. With a name they are also written."""
        saving = None if name is None else self.save_weights_for_sampler(name)

        def snapshot() -> Any:
            if saving:
                saving.result()
            return self._trainer.snapshot()

        return SamplingClient(self._engines, self._files, self._lora, self._submit(snapshot)._future)

    def create_sampling_client(self, model_path: str) -> SamplingClient:
        return open_weights(self._engines, self._files, model_path)

    def get_tokenizer(self) -> Any:
        return self._files.tokenizer

    forward_async = queued(forward)
    forward_backward_async = queued(forward_backward)
    forward_backward_custom_async = queued(forward_backward_custom)
    optim_step_async = queued(optim_step)
    save_state_async = queued(save_state)
    save_weights_for_sampler_async = queued(save_weights_for_sampler)
    load_state_async = queued(load_state)
    load_state_with_optimizer_async = queued(load_state_with_optimizer)
    save_weights_and_get_sampling_client_async = queued(save_weights_and_get_sampling_client)
    create_sampling_client_async = in_a_thread(create_sampling_client)

    def _submit(self, work: Callable[..., T], *arguments: Any) -> APIFuture[T]:
        return APIFuture(self._thread.submit(_unless_interrupted, work, *arguments))

    def _noting_failure(self, backward: Callable[[], T]) -> T:
        try:
            return backward()
        except Exception as error:
            self._lost = error
            raise

    def _path(self, kind: str, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.=-]*", name):
            raise UserError(f'"{name}" is no name for weights. Use letters, digits, _, . and -.')
        return self._folder / kind / name

    def _save(self, path: Path, with_optimizer: bool, overwrite: bool) -> SaveWeightsResponse:
        if path.exists() and not overwrite:
            raise UserError(f"{path} is there already. Choose another name, or pass overwrite=True.")
        write_state(path, self._trainer, with_optimizer)
        return SaveWeightsResponse(str(path))

    def _load(self, path: str, with_optimizer: bool) -> None:
        read_state(path, self._trainer, self._files, self._lora, with_optimizer)
        self._lost = None


def _unless_interrupted(work: Callable[..., T], *arguments: Any) -> T:
    """A program's exit waits for the calls that are queued, which is right unless Ctrl-C has ended it."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        raise UserError("The program was interrupted.")
    return work(*arguments)


def _named(name: str, options: Options) -> tuple[Loss, tuple[str, ...]]:
    """The loss, and the inputs that it reads."""
    if name not in (known := ["cross_entropy", *LOSSES]):
        raise UserError(f'There is no loss "{name}". {suggestion(name, known)}')
    if options and (name == "cross_entropy" or options.keys() & schema.Loss.model_fields):
        raise UserError(f"{name} does not take the options {', '.join(options)}.")
    if name == "cross_entropy":
        return CROSS_ENTROPY, ("weights",)
    return make_loss(schema.Loss.model_validate({"name": name, **(options or {})})), ("logprobs", "advantages")


def _output(logprobs_D: Sequence[Floats], loss: float, /, **metrics: float) -> ForwardBackwardOutput:
    return ForwardBackwardOutput([{"logprobs": TensorData(each)} for each in logprobs_D], {"loss:sum": loss, **metrics})
