"""The entry points for a training loop of your own: `ServiceClient`, the tokenizer and the renderer."""

import atexit
import secrets
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self

from asyncrl.client.engines import Engines
from asyncrl.client.futures import async_in_thread
from asyncrl.client.sampling import SamplingClient
from asyncrl.client.states import open_sampling_client
from asyncrl.client.training import TrainingClient
from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.validation import validate
from asyncrl.models.device import claim_device, pick_dtype
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles, read_generation_end_tokens
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import choose
from asyncrl.training.trainer import Trainer


class ServiceClient:
    """Creates training and sampling clients, and owns the engines that they sample with.

    `base_url` is the address of a running SGLang server. `learner` and `rollout` take the keys of the config's tables
    of the same names. Saved weights go under `run_dir`.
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
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise UserError('dtype is "auto", "bfloat16" or "float32".')
        self._learner_settings = validate(Learner, learner or {}, "learner.")
        if self._learner_settings.ranks > 1:
            raise UserError("A loop of your own trains in one process. Remove learner.ranks.")
        self._run_dir = Path(run_dir).expanduser().absolute()
        self._device = claim_device(self._learner_settings)
        self._dtype = pick_dtype(dtype, self._device)
        rollout_settings = validate(Rollout, {"url": base_url, **(rollout or {})}, "rollout.")
        self._engines = Engines(self._dtype, rollout_settings)
        # Clients share an engine only if they hold the same `ModelFiles` object.
        self._model_files = cache(partial(ModelFiles, image_args=image_args))
        atexit.register(self._engines.close)

    def create_lora_training_client(
        self, base_model: str, rank: int = 32, seed: int | None = None, *, alpha: float = 32.0, targets: Any = ()
    ) -> TrainingClient:
        """Loads a model, and returns a client that trains a new adapter for it."""
        files = self._open_model(base_model)
        lora = validate(Lora, {"rank": rank, "alpha": alpha, "targets": targets})
        return self._open_training_client(files, lora, seed)

    def create_training_client_from_state(self, path: str) -> TrainingClient:
        """Returns a client that continues from any PEFT folder or run folder, with a fresh optimizer."""
        files = self._open_base_model_of(path)
        lora = choose(str(path), None).lora(files)
        client = self._open_training_client(files, lora, seed=None)
        client.load_state(path).result()
        return client

    def create_training_client_from_state_with_optimizer(self, path: str) -> TrainingClient:
        """Returns a client that continues exactly where `save_state` wrote `path`."""
        client = self.create_training_client_from_state(path)
        client.load_state_with_optimizer(path).result()
        return client

    def create_sampling_client(self, model_path: str | None = None, base_model: str | None = None) -> SamplingClient:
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

    def close(self) -> None:
        """Stops the engines, including any SGLang server that they started. The program's exit does this too."""
        self._engines.close()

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
        return self._model_files(_resolve_model_name(name), None)

    def _open_base_model_of(self, path: str) -> ModelFiles:
        """Returns the model that the adapter at `path` was trained on, at the revision that the adapter records."""
        peft_config = choose(str(path), None).peft_config
        name = peft_config.get("base_model_name_or_path")
        if not name:
            raise UserError(f"{path} names no base model. Set base_model_name_or_path in its adapter_config.json.")
        files = self._open_model(name)
        revision = peft_config.get("revision")
        if revision in (None, files.commit):
            return files
        return self._model_files(name, revision)

    def _open_training_client(self, files: ModelFiles, lora: Lora, seed: int | None) -> TrainingClient:
        if seed is None:
            seed = secrets.randbits(32)
        open_trainer = partial(
            Trainer,
            files,
            dtype=self._dtype,
            device=self._device,
            seed=seed,
            pack_tokens=self._learner_settings.pack_tokens,
        )
        # Each client saves in a folder of its own, so that a second run of a script overwrites nothing.
        folder = self._run_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return TrainingClient(open_trainer, files, lora, self._engines, folder)


def get_tokenizer(model_name: str) -> Any:
    """Returns the tokenizer of a model on the hub or in a folder."""
    return ModelFiles(_resolve_model_name(model_name)).tokenizer


def get_renderer(
    name: Any = None, tokenizer: Any = None, *, image_args: Mapping[str, Any] | None = None, **template_args: Any
) -> Renderer:
    """Returns a renderer that uses the model's own chat template. The tokenizer may be the only argument.

    `name` is accepted for code that was written for Tinker. It matters only if it contains "disable_thinking".
    """
    if tokenizer is None:
        if isinstance(name, str | None):
            raise UserError("Give it a tokenizer: get_renderer(tokenizer=get_tokenizer(MODEL)).")
        tokenizer = name
    if isinstance(name, str) and "disable_thinking" in name:
        template_args = {"enable_thinking": False} | template_args
    folder = Path(tokenizer.name_or_path).absolute()  # `get_tokenizer` leaves the model's folder there.
    has_processor = any((folder / file).exists() for file in PROCESSOR_FILES)
    images = ModelFiles(str(folder), None, image_args).images if has_processor or image_args else None
    end_tokens = [token for token in read_generation_end_tokens(folder) if token is not None]
    return Renderer(tokenizer, template_args, stop=end_tokens, images=images)


def _resolve_model_name(model: str) -> str:
    """Returns the absolute path of a local model, and a name on the hub unchanged."""
    path = Path(model).expanduser()
    if path.is_dir() or str(model).startswith((".", "~")):
        return str(path.resolve())
    return str(model)
