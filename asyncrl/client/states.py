"""A client's saved weights: a PEFT folder, which may also hold the trainer's whole state."""

from concurrent.futures import Future
from pathlib import Path

import safetensors

from asyncrl.client.engines import Engines
from asyncrl.client.sampling import SamplingClient
from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.session.start import load_matching_adapter, without_reward_head
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter, write_peft_folder

_STATE = "state.safetensors"


def write_state(folder: Path, trainer: Trainer, with_optimizer: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if with_optimizer:
            write_atomically(folder / _STATE, trainer.save())
        write_peft_folder(folder, trainer.snapshot(), trainer.peft_config)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}.") from None


def read_state(path: str, trainer: Trainer, files: ModelFiles, lora: Lora, with_optimizer: bool) -> None:
    chosen = without_reward_head(load_matching_adapter(path, files))
    if (theirs := chosen.lora()) != lora:
        raise UserError(f"{path} has another shape ({theirs}). Open it with create_training_client_from_state.")
    if not with_optimizer:
        return trainer.start_from(chosen.adapter)
    try:
        trainer.load(Path(path, _STATE).expanduser().read_bytes())
    except (OSError, safetensors.SafetensorError):
        raise UserError(f"{path} holds no sound state of Adam. Name a path from save_state.") from None


def open_weights(engines: Engines, files: ModelFiles, path: str) -> SamplingClient:
    chosen, weights = without_reward_head(load_matching_adapter(path, files)), Future[Adapter]()
    weights.set_result(chosen.adapter)
    return SamplingClient(engines, files, chosen.lora(), weights)
