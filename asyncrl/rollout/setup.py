"""What a worker builds from the learner's welcome, checked to be the same as the learner's own."""

import json
import logging
from collections.abc import Sequence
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
    config = validate(Config, json.loads(welcome.config))
    rollout = config.rollout.model_copy(update={"gpus": [], "metrics_address": None})  # each worker has its own
    named = [name for env in config.env.values() for name in (env.kind, *env.named_code)]
    files = [where for name in named if (where := name.rpartition(":")[0]).endswith(".py")]
    if not all(Path(rollout.code_dir, file).exists() for file in [".", *files]):  # it is the learner's machine's
        rollout = rollout.model_copy(update={"code_dir": str(Path.cwd())})
    return config.model_copy(update={"rollout": override_rollout(rollout, overrides)})


def open_model(config: Config, welcome: Welcome) -> ModelFiles:
    try:
        files = ModelFiles.of(config, config.rollout.model_path)
        if config.rollout.attaches:  # the weights are the server's, and the probes check them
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
    """The environments, set up. They outlast a learner's restart that changes nothing of theirs."""

    def __init__(self, host: ModelProvider) -> None:
        super().__init__()
        self._host = host
        self.by_name: dict[str, Environment] = {}
        self._made_for: object = None

    def fits(self, config: Config, welcome: Welcome) -> bool:
        return self._made_for == _what_environments_take(config, welcome)

    async def change(self, config: Config, files: ModelFiles, welcome: Welcome) -> None:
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
                log.info("env.%s is played from %s.", name, file)
        for environment in self.by_name.values():
            await self.enter_async_context(environment.running(self._host))
        self._made_for = _what_environments_take(config, welcome)


def _what_environments_take(config: Config, welcome: Welcome) -> object:
    keys = {"env", "sampling", "group_size", "template_args", "seed"}
    return config.model_dump(include=keys), config.eval.temperature, config.rollout.code_dir, welcome.env_fingerprints
