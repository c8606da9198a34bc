"""Where a loop gets its clients, its tokenizer and its renderer."""

import atexit
import secrets
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self

from asyncrl.client.engines import Engines
from asyncrl.client.futures import in_a_thread
from asyncrl.client.sampling import SamplingClient
from asyncrl.client.states import open_weights
from asyncrl.client.training import TrainingClient
from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.validation import validate
from asyncrl.models.base import claim_device, pick_dtype
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from asyncrl.store.choosing import choose
from asyncrl.training.trainer import Trainer


class ServiceClient:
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
        """`base_url` is a running SGLang server's. `learner` and `rollout` are as the config's tables."""
        if dtype not in ("auto", "bfloat16", "float32"):
            raise UserError('dtype is "auto", "bfloat16" or "float32".')
        self._learner, self._folder = (
            validate(Learner, learner or {}, "learner."),
            Path(run_dir).expanduser().absolute(),
        )
        if self._learner.ranks > 1:
            raise UserError("A loop of your own trains in one process. Remove learner.ranks.")
        self._device = claim_device(self._learner)
        self._dtype = pick_dtype(dtype, self._device)
        self._engines = Engines(self._dtype, validate(Rollout, {"url": base_url, **(rollout or {})}, "rollout."))
        self._open = cache(partial(ModelFiles, image_args=image_args))
        atexit.register(self._engines.close)

    def create_lora_training_client(
        self, base_model: str, rank: int = 32, seed: int | None = None, *, alpha: float = 32.0, targets: Any = ()
    ) -> TrainingClient:
        files, lora = (
            self._open(_located(base_model), None),
            validate(Lora, {"rank": rank, "alpha": alpha, "targets": targets}),
        )
        return self._training(files, lora.model_copy(update={"targets": ModelLayout(files).targets(lora)}), seed)

    def create_training_client_from_state(self, path: str) -> TrainingClient:
        """From any PEFT folder or run's folder."""
        client = self._training(self._base_of(path), choose(str(path), None).lora(), None)
        client.load_state(path).result()
        return client

    def create_training_client_from_state_with_optimizer(self, path: str) -> TrainingClient:
        client = self.create_training_client_from_state(path)
        client.load_state_with_optimizer(path).result()
        return client

    def create_sampling_client(self, model_path: str | None = None, base_model: str | None = None) -> SamplingClient:
        """Of saved weights, or without them of the base model."""
        if not (model_path or base_model):
            raise UserError("Give model_path, base_model or both.")
        files = self._open(_located(base_model), None) if base_model else self._base_of(str(model_path))
        return (
            open_weights(self._engines, files, model_path)
            if model_path
            else SamplingClient(self._engines, files, None, None)
        )

    def close(self) -> None:
        """Ends its engines, and so any SGLang server that it started. The end of the program does too."""
        self._engines.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    create_lora_training_client_async = in_a_thread(create_lora_training_client)
    create_training_client_from_state_async = in_a_thread(create_training_client_from_state)
    create_training_client_from_state_with_optimizer_async = in_a_thread(
        create_training_client_from_state_with_optimizer
    )
    create_sampling_client_async = in_a_thread(create_sampling_client)

    def _base_of(self, path: str) -> ModelFiles:
        config = choose(str(path), None).peft_config
        if not (base := config.get("base_model_name_or_path")):
            raise UserError(f"{path} names no base model. Set base_model_name_or_path in its adapter_config.json.")
        files = self._open(_located(base), None)
        return files if config.get("revision") in (None, files.commit) else self._open(base, config["revision"])

    def _training(self, files: ModelFiles, lora: Lora, seed: int | None) -> TrainingClient:
        """Each saves in a folder of its own, so that no run of a script writes over another's."""
        seed = secrets.randbits(32) if seed is None else seed
        trainer = Trainer(files, lora, self._dtype, self._device, seed, self._learner.pack_tokens)
        folder = self._folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return TrainingClient(trainer, files, lora, self._engines, folder)


def get_tokenizer(model_name: str) -> Any:
    return ModelFiles(_located(model_name)).tokenizer


def get_renderer(
    name: Any = None, tokenizer: Any = None, *, image_args: Mapping[str, Any] | None = None, **template_args: Any
) -> Renderer:
    """Always the model's own template. Of a renderer's name, only "disable_thinking" in it counts."""
    if tokenizer is None and isinstance(name, str | None):
        raise UserError("Give it a tokenizer: get_renderer(tokenizer=get_tokenizer(MODEL)).")
    thinking = {"enable_thinking": False} if isinstance(name, str) and "disable_thinking" in name else {}
    tokenizer = name if tokenizer is None else tokenizer
    folder = Path(tokenizer.name_or_path).absolute()  # as get_tokenizer leaves it
    sees = any((folder / each).exists() for each in PROCESSOR_FILES)
    images = ModelFiles(str(folder), None, image_args).images if sees or image_args else None
    return Renderer(tokenizer, thinking | template_args, images=images)


def _located(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() or str(model).startswith((".", "~")) else str(model)
