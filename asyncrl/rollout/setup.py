"""Builds a worker's config, model files and environments, and checks that they are the same as the learner's."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from asyncrl.config import Config, override_rollout
from asyncrl.config.validation import validate
from asyncrl.envs.aux_models.provider import ModelProvider
from asyncrl.envs.environment import Environment, load_environments
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.messages import Welcome
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)


def worker_config(welcome: Welcome, overrides: Sequence[str]) -> Config:
    """Returns the learner's config, adapted to this machine and with the worker's own overrides."""
    config = validate(Config, json.loads(welcome.config))
    # The GPUs and the metrics address differ from worker to worker, so only an override can set them.
    rollout = config.rollout.model_copy(update={"gpus": [], "metrics_address": None})
    if not _has_learners_code_dir(config):
        rollout = rollout.model_copy(update={"code_dir": str(Path.cwd())})
    rollout = override_rollout(rollout, overrides)
    if rollout.quantisation and not config.rollout.quantisation:
        raise UserError("Give rollout.quantisation to the learner, which has to allow for the larger logprob gap.")
    return config.model_copy(update={"rollout": rollout})


def _has_learners_code_dir(config: Config) -> bool:
    """Returns whether this machine has the learner's `code_dir`, with every Python file that the config names."""
    code_dir = Path(config.rollout.code_dir)
    for env in config.env.values():
        for reference in (env.kind, *env.named_code):
            file, _, _ = reference.rpartition(":")
            if file.endswith(".py") and not (code_dir / file).exists():
                return False
    return code_dir.exists()


def open_model(config: Config, welcome: Welcome) -> ModelFiles:
    """Returns this machine's copy of the model. Raises `UserError` if it is not the one that the learner trains."""
    try:
        files = ModelFiles.from_config(config, config.rollout.model_path)
        if config.rollout.attaches:  # The weights are in a server that is already running. The probes check them.
            is_same = files.tokenizer_fingerprint == welcome.tokenizer_fingerprint
        else:
            is_same = files.fingerprint == welcome.model_fingerprint
    except UserError as error:
        raise UserError(f"{error} A worker names its own copy with rollout.model_path.") from None
    if not is_same:
        raise UserError(
            f'"{files.name}" here is not the model that the learner trains: its weights, tokenizer or chat template '
            "differ. Set rollout.model_path to a copy of the learner's."
        )
    return files


class Environments(AsyncExitStack):
    """The environments that are set up. They stay up when a learner restarts with the same settings for them.

    `on_warning` is told of a judge's failed requests, so that the operator hears of them before they fail a group.
    """

    def __init__(self, provider: ModelProvider, on_warning: Callable[[str], None]) -> None:
        super().__init__()
        self.by_name: dict[str, Environment] = {}
        self._provider = provider
        self._on_warning = on_warning
        self._loaded_settings: object = None

    def match(self, config: Config, welcome: Welcome) -> bool:
        """Returns whether the environments that are up are the ones that this config asks for."""
        return self._loaded_settings == self._settings_of(config, welcome)

    def reconfigure(self, config: Config) -> None:
        """Takes up the settings that need no new set-up."""
        for environment in self.by_name.values():
            environment.reconfigure(config)

    async def reload(self, config: Config, files: ModelFiles, welcome: Welcome) -> None:
        """Tears the environments down, and sets up those of this config."""
        await self.aclose()
        self.by_name = await load_environments(config, files)
        for name, environment in self.by_name.items():
            file = environment.code.kind.module.__file__
            if environment.fingerprint != welcome.env_fingerprints[name]:
                raise UserError(
                    f"env.{name} differs from the learner's. Here it is {file}. Give both the same code, or set "
                    "rollout.code_dir. If it defines the data set, make that depend only on the config and the seed."
                )
            if not environment.code.kind.is_builtin:
                log.info("env.%s runs the code in %s.", name, file)
        for environment in self.by_name.values():
            await self.enter_async_context(environment.running(self._provider, self._on_warning))
        self._loaded_settings = self._settings_of(config, welcome)

    def _settings_of(self, config: Config, welcome: Welcome) -> object:
        """Returns everything that the environments are built from and that `reconfigure` cannot change."""
        tables = [config.env[name].model_dump(exclude={"weight", "sampling"}) for name in welcome.env_fingerprints]
        captured = [env.captured_settings(config) for name, env in self.by_name.items() if name in config.env]
        shared = config.model_dump(include={"template_args", "seed"})
        return tables, captured, shared, config.eval.temperature, config.rollout.code_dir, welcome.env_fingerprints
