"""What a worker builds from the learner's welcome, checked to be the same as the learner's own."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from asyncrl.config import Config, override_rollout
from asyncrl.config.validation import validate
from asyncrl.engines import Engine
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.envs.environment import Environment, load_environments
from asyncrl.errors import UserError
from asyncrl.models.files import ModelFiles
from asyncrl.models.network import pick_device
from asyncrl.protocol.messages import Welcome

log = logging.getLogger(__name__)


def worker_config(welcome: Welcome, overrides: Sequence[str]) -> Config:
    config = validate(Config, json.loads(welcome.config))
    rollout = config.rollout
    if not Path(rollout.code_dir).is_dir():  # it is a folder of the learner's machine
        rollout = rollout.model_copy(update={"code_dir": str(Path.cwd())})
    return config.model_copy(update={"rollout": override_rollout(rollout, overrides)})


def open_model(config: Config, welcome: Welcome) -> ModelFiles:
    try:
        files = ModelFiles(config.rollout.model_path or config.model)
    except UserError as error:
        raise UserError(f"{error} A worker names its own copy with rollout.model_path.") from None
    if files.fingerprint != welcome.model_fingerprint:
        raise UserError(
            f'"{files.name}" here is not the model that the learner trains: its weights, tokenizer or chat template '
            "differ. Set rollout.model_path to a copy of the learner's."
        )
    return files


async def open_environments(config: Config, files: ModelFiles, welcome: Welcome) -> dict[str, Environment]:
    environments = await load_environments(config, files)
    for name, environment in environments.items():
        if environment.fingerprint != welcome.env_fingerprints[name]:
            raise UserError(
                f"env.{name} differs from the learner's. Give both the same code, and if it defines the data set, "
                "make that depend only on the config and the seed."
            )
    return environments


def open_engine(config: Config, files: ModelFiles) -> Engine:
    device = pick_device(config.rollout.device)
    log.info("Sampling with the embedded engine on %s in %s.", device, config.dtype)
    return EmbeddedEngine(files, config.dtype, device, config.lora.scale, config.rollout.max_sequences)
