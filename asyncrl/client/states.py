"""Writes and reads what a client saves: a PEFT folder, which may also hold the optimizer's state."""

from concurrent.futures import Future
from pathlib import Path

import safetensors

from asyncrl.client.engines import Engines
from asyncrl.client.sampling import SamplingClient
from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.session.choosing import choose
from asyncrl.session.first_release import first_release_lora
from asyncrl.session.start import load_matching_adapter
from asyncrl.training.backend import TrainerBackend
from asyncrl.weights.adapter import Adapter, write_peft_folder

_STATE_FILE = "state.safetensors"


def write_state(folder: Path, trainer: TrainerBackend, *, with_optimizer: bool) -> None:
    """Writes the trainer's adapter as a PEFT folder, and optionally its whole state beside it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if with_optimizer:
            write_atomically(folder / _STATE_FILE, trainer.save())
        write_peft_folder(folder, trainer.snapshot(), trainer.peft_config)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}.") from None


def read_state(path: str, trainer: TrainerBackend, files: ModelFiles, lora: Lora, *, with_optimizer: bool) -> None:
    """Loads the adapter at `path` into a trainer. It must be of the same model, and have the same `lora` settings."""
    stored = load_matching_adapter(path, files).without_reward_head()
    stored_lora = stored.lora(files)
    if stored_lora != AdapterSpec(files, lora).explicit_lora:
        raise UserError(f"{path} has another shape ({stored_lora}). Open it with create_training_client_from_state.")
    if not with_optimizer:
        trainer.start_from(stored.adapter)
        return
    try:
        trainer.load(Path(path, _STATE_FILE).expanduser().read_bytes())
    except (OSError, safetensors.SafetensorError):
        raise UserError(f"{path} has no readable optimizer state. Give a path that save_state returned.") from None


def first_release_shape(path: str, files: ModelFiles, lora: Lora) -> Lora | None:
    """Returns the shape of the adapter at `path`, if only the first release gave `lora` that shape."""
    former = first_release_lora(files, lora)
    if former is None or former == AdapterSpec(files, lora).explicit_lora:
        return None
    try:
        return former if choose(path, None).lora(files) == former else None
    except UserError:  # A queued call may have yet to write it. If not, `read_state` says what is wrong.
        return None


def open_sampling_client(engines: Engines, files: ModelFiles, path: str) -> SamplingClient:
    """Returns a client that samples from the adapter at `path`."""
    stored = load_matching_adapter(path, files).without_reward_head()
    weights = Future[Adapter]()
    weights.set_result(stored.adapter)
    return SamplingClient(engines, files, stored.lora(files), weights)
