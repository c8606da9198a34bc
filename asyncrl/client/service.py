"""The entry point for a training loop of your own: `ServiceClient`, and the tokenizer."""

import atexit
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self

from asyncrl.client.backend import Backend
from asyncrl.client.engines import CLOSED_MESSAGE, Engines
from asyncrl.client.futures import APIFuture, async_in_thread, finished
from asyncrl.client.sampling import SamplingClient, open_sampling_client
from asyncrl.client.targets import chosen_targets
from asyncrl.client.training import TrainingClient
from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.validation import validate
from asyncrl.models.device import claim_device, pick_dtype
from asyncrl.models.files import ModelFiles, resolve_model_name
from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import base_model_of, choose
from asyncrl.session.ranks import local_ranks


class ServiceClient:
    """Creates training and sampling clients, and owns the models that they share.

    `base_url` is the address of a running SGLang server. `learner` and `rollout` take the keys of the config's tables
    of the same names. Saved weights go under `run_dir`. Tinker's labels, such as `user_metadata`, are accepted
    and not kept.
    """

    def __init__(
        self,
        base_url: str | None = None,
        *,
        run_dir: str | Path = "runs/loop",
        dtype: Literal["auto", "bfloat16", "float32"] = "auto",
        image_args: Mapping[str, Any] | None = None,
        learner: Mapping[str, Any] | None = None,
        rollout: Mapping[str, Any] | None = None,
        user_metadata: Mapping[str, str] | None = None,
        display_name: str | None = None,
        project_id: str | None = None,
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise UserError('dtype is "auto", "bfloat16" or "float32".')
        learner_settings = validate(Learner, learner or {}, "learner.")
        rollout_settings = validate(Rollout, {"url": base_url, **(rollout or {})}, "rollout.")
        self._run_dir = Path(run_dir).expanduser().absolute()
        self._cleanup = ExitStack()
        rank_group = self._cleanup.enter_context(local_ranks(learner_settings)) if learner_settings.ranks > 1 else None
        device = rank_group.device if rank_group else claim_device(learner_settings)
        resolved_dtype = pick_dtype(dtype, device)
        self._engines = Engines(resolved_dtype, rollout_settings)
        self._cleanup.callback(self._engines.close)
        self._backend = Backend(learner_settings, resolved_dtype, device, self._engines, rank_group)
        # Clients share a model only if they hold the same `ModelFiles` object.
        self._model_files = cache(partial(ModelFiles, image_args=image_args))
        atexit.register(self._cleanup.close)

    def create_lora_training_client(
        self,
        base_model: str,
        rank: int = 32,
        seed: int | None = None,
        *,
        alpha: float = 32.0,
        targets: Any = (),
        train_mlp: bool = True,
        train_attn: bool = True,
        train_unembed: bool = False,
        user_metadata: Mapping[str, str] | None = None,
    ) -> TrainingClient:
        """Returns a client that trains a new adapter. The first client of a model loads it."""
        if train_unembed:
            raise UserError("The output layer cannot have an adapter. Remove train_unembed.")
        files = self._open_model(base_model)
        lora = validate(Lora, {"rank": rank, "alpha": alpha, "targets": targets})
        if not (train_mlp and train_attn):
            kept = chosen_targets(files, lora, train_mlp=train_mlp, train_attn=train_attn)
            lora = lora.model_copy(update={"targets": kept})
        return self._open_training_client(files, lora, seed)

    def create_training_client_from_state(
        self, path: str, *, user_metadata: Mapping[str, str] | None = None
    ) -> TrainingClient:
        """Returns a client that continues from any PEFT folder or run folder, with a fresh optimizer."""
        files = self._open_base_model_of(path)
        lora = choose(str(path), None).lora(files)
        client = self._open_training_client(files, lora, seed=None)
        client.load_state(path).result()
        return client

    def create_training_client_from_state_with_optimizer(
        self, path: str, *, user_metadata: Mapping[str, str] | None = None
    ) -> TrainingClient:
        """Returns a client that continues exactly where `save_state` wrote `path`."""
        client = self.create_training_client_from_state(path)
        client.load_state_with_optimizer(path).result()
        return client

    def create_sampling_client(
        self, model_path: str | None = None, base_model: str | None = None, *, record_stability_info: bool = False
    ) -> SamplingClient:
        """Returns a client that samples from the adapter at `model_path`, or without one from `base_model`."""
        if base_model:
            files = self._open_model(base_model)
        elif model_path:
            files = self._open_base_model_of(model_path)
        else:
            raise UserError("Give model_path, base_model or both.")
        if model_path:
            return open_sampling_client(self._engines, files, model_path)
        return SamplingClient(self._engines, files, lora=None, weights=None)

    def close(self, status: str | None = None, detail: str | None = None) -> APIFuture[None]:
        """Stops the engines, any SGLang server that they started, and the other ranks. The program's exit does too.

        The arguments and the result, which is finished already, are there for code that was written for Tinker.
        """
        if self._backend.distributed_trainer:
            self._backend.distributed_trainer.close(CLOSED_MESSAGE)
        self._cleanup.close()
        return APIFuture(finished(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    create_lora_training_client_async = async_in_thread(create_lora_training_client)
    create_training_client_from_state_async = async_in_thread(create_training_client_from_state)
    create_training_client_from_state_with_optimizer_async = async_in_thread(
        create_training_client_from_state_with_optimizer
    )
    create_sampling_client_async = async_in_thread(create_sampling_client)

    def _open_model(self, name: str) -> ModelFiles:
        return self._model_files(resolve_model_name(name), None)

    def _open_base_model_of(self, path: str) -> ModelFiles:
        """Returns the model that the adapter at `path` was trained on, at the revision that the adapter records."""
        name, revision = base_model_of(str(path))
        files = self._open_model(name)
        if revision in (None, files.commit):
            return files
        return self._model_files(name, revision)

    def _open_training_client(self, files: ModelFiles, lora: Lora, seed: int | None) -> TrainingClient:
        # Each client saves in a folder of its own, so that a second run of a script overwrites nothing.
        folder = self._run_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return TrainingClient(self._backend, files, lora, seed, folder)


def get_tokenizer(model_name: str) -> Any:
    """Returns the tokenizer of a model on the hub or in a folder."""
    return ModelFiles(resolve_model_name(model_name)).tokenizer
