"""The client that trains one adapter."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch

from asyncrl.client.adapter_trainer import ForwardBackwardOutput, optimizer_settings
from asyncrl.client.backend import Backend
from asyncrl.client.batches import Options, validate_batch, validate_custom_batch
from asyncrl.client.futures import APIFuture, SelfFuture, async_in_thread, async_inline
from asyncrl.client.sampling import SamplingClient, open_sampling_client
from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.session.choosing import choose
from asyncrl.session.first_release import first_release_lora
from asyncrl.types import AdamParams, Datum
from asyncrl.weights.adapter import Adapter

T = TypeVar("T")

CustomLoss: TypeAlias = Callable[[list[Datum], list[torch.Tensor]], tuple[torch.Tensor, Mapping[str, float]]]

WEIGHTS_NAME = re.compile(r"\w[\w.=-]*")


@dataclass(frozen=True)
class OptimStepResponse:
    """The metrics of an update: "grad_norm", from before clipping."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class SaveWeightsResponse:
    """The folder that weights were saved in."""

    path: str


class TrainingClient(SelfFuture):
    """Trains one adapter. A call validates its input, queues its work and returns a future.

    One thread does the queued work, so calls take effect in the order in which they were made.
    """

    def __init__(self, backend: Backend, files: ModelFiles, lora: Lora, seed: int | None, folder: Path) -> None:
        self._backend = backend
        self._adapter = backend.new_adapter(files, lora, seed)
        self._files = files
        self._lora = lora
        self._folder = folder
        self._executor = ThreadPoolExecutor(1, "trainer")

    def forward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Options = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Computes the loss, and the logprob of every target token whether or not the loss has a term for it."""
        batch = validate_batch(data, loss_fn, loss_fn_config, self._files, for_backward=False)
        return self._submit(lambda: self._adapter.forward(batch))

    def forward_backward(
        self, data: Sequence[Datum], loss_fn: str, loss_fn_config: Options = None
    ) -> APIFuture[ForwardBackwardOutput]:
        """Accumulates the gradient of the loss's sum. Logprobs are computed only where the loss has a term."""
        batch = validate_batch(data, loss_fn, loss_fn_config, self._files, for_backward=True)
        return self._submit(lambda: self._adapter.forward_backward(batch))

    def forward_backward_custom(self, data: Sequence[Datum], loss_fn: CustomLoss) -> APIFuture[ForwardBackwardOutput]:
        """Accumulates the gradient of `loss_fn(data, logprobs)`, which returns a loss and its metrics."""
        loss_of_logprobs = partial(loss_fn, list(data))
        batch = validate_custom_batch(data, self._files)
        return self._submit(lambda: self._adapter.forward_backward_custom(batch, loss_of_logprobs))

    def optim_step(self, adam_params: AdamParams) -> APIFuture[OptimStepResponse]:
        """Applies and clears the gradients. After a backward pass that failed, it only clears them, and raises."""
        settings = optimizer_settings(adam_params)
        return self._submit(lambda: OptimStepResponse({"grad_norm": self._adapter.optim_step(settings)}))

    def save_state(
        self,
        name: str,
        ttl_seconds: int | None = None,
        overwrite: bool = False,
        user_metadata: Mapping[str, str] | None = None,
    ) -> APIFuture[SaveWeightsResponse]:
        """Saves a PEFT folder with Adam's state beside the weights. Nothing expires, and no metadata is kept."""
        path = self._path("weights", name)
        return self._submit(lambda: self._save(path, with_optimizer=True, overwrite=overwrite))

    def save_weights_for_sampler(
        self, name: str, ttl_seconds: int | None = None, user_metadata: Mapping[str, str] | None = None
    ) -> APIFuture[SaveWeightsResponse]:
        """Saves a PEFT folder with the weights alone. It replaces any earlier one of this name."""
        path = self._path("sampler_weights", name)
        return self._submit(lambda: self._save(path, with_optimizer=False, overwrite=True))

    def load_state(self, path: str) -> APIFuture[None]:
        """Loads the weights of any adapter with this one's shape, and resets Adam."""
        return self._submit_load(path, with_optimizer=False)

    def load_state_with_optimizer(self, path: str) -> APIFuture[None]:
        """Loads the weights and Adam's state from a path that `save_state` returned."""
        return self._submit_load(path, with_optimizer=True)

    def save_weights_and_get_sampling_client(
        self, name: str | None = None, *, record_stability_info: bool = False
    ) -> SamplingClient:
        """Returns a client that samples from the weights as the calls so far leave them. A `name` also saves them."""
        saved = None if name is None else self.save_weights_for_sampler(name)

        def snapshot() -> Adapter:
            if saved:
                saved.result()  # If saving failed, the sampling client's calls raise that error.
            return self._adapter.snapshot()

        return SamplingClient(self._backend.engines, self._files, self._lora, self._submit(snapshot)._future)

    def create_sampling_client(self, model_path: str, *, record_stability_info: bool = False) -> SamplingClient:
        """Returns a client that samples from a saved adapter of this model."""
        return open_sampling_client(self._backend.engines, self._files, model_path)

    def get_tokenizer(self) -> Any:
        return self._files.tokenizer

    forward_async = async_inline(forward)
    forward_backward_async = async_inline(forward_backward)
    forward_backward_custom_async = async_inline(forward_backward_custom)
    optim_step_async = async_inline(optim_step)
    save_state_async = async_inline(save_state)
    save_weights_for_sampler_async = async_inline(save_weights_for_sampler)
    load_state_async = async_inline(load_state)
    load_state_with_optimizer_async = async_inline(load_state_with_optimizer)
    save_weights_and_get_sampling_client_async = async_inline(save_weights_and_get_sampling_client)
    create_sampling_client_async = async_in_thread(create_sampling_client)

    def _submit(self, work: Callable[[], T]) -> APIFuture[T]:
        return APIFuture(self._executor.submit(_run_unless_interrupted, work))

    def _path(self, subfolder: str, name: str) -> Path:
        if not WEIGHTS_NAME.fullmatch(name):
            raise UserError(f'"{name}" is not a valid name for weights. Use letters, digits, _, . and -.')
        return self._folder / subfolder / name

    def _save(self, path: Path, *, with_optimizer: bool, overwrite: bool) -> SaveWeightsResponse:
        if path.exists() and not overwrite:
            raise UserError(f"{path} is there already. Choose another name, or pass overwrite=True.")
        files = self._adapter.checkpoint_files(with_optimizer=with_optimizer)
        try:
            path.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                write_atomically(path / name, content)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from None
        return SaveWeightsResponse(str(path))

    def _submit_load(self, path: str, *, with_optimizer: bool) -> APIFuture[None]:
        """Queues a load. If these settings had another shape when the first release saved `path`, that one is kept."""
        former_shape = _first_release_shape(str(path), self._files, self._lora)
        self._lora = former_shape or self._lora

        def run() -> None:
            if former_shape:
                self._adapter = self._backend.new_adapter(self._files, former_shape, seed=None)
            self._adapter.load(path, with_optimizer=with_optimizer)

        return self._submit(run)


def _run_unless_interrupted(work: Callable[[], T]) -> T:
    """Returns `work()`, unless Ctrl-C has ended the program. Python's exit would otherwise wait for the whole queue."""
    uncaught_error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1")
    if isinstance(uncaught_error, KeyboardInterrupt) and not is_interactive:
        raise UserError("The program was interrupted.")
    return work()


def _first_release_shape(path: str, files: ModelFiles, lora: Lora) -> Lora | None:
    """Returns the shape of the adapter at `path`, if only the first release gave `lora` that shape."""
    former = first_release_lora(files, lora)
    if former is None or former == AdapterSpec(files, lora).explicit_lora:
        return None
    try:
        return former if choose(path, None).lora(files) == former else None
    except UserError:  # A queued call may have yet to write it. If not, loading it says what is wrong.
        return None
