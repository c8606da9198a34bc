"""One [env.NAME] table, loaded: whichever way it was written, it turns a problem into a group builder."""

import hashlib
import inspect
import json
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self

from asyncrl.config import Config
from asyncrl.config.validation import declared_options, parameters
from asyncrl.envs import function
from asyncrl.envs.chat import ChatEnv
from asyncrl.envs.data.datafile import DataFile
from asyncrl.envs.data.followed import Followed
from asyncrl.envs.dataset import FlatDataset
from asyncrl.envs.groups import RowGroup
from asyncrl.envs.kinds import load_kind
from asyncrl.envs.renderer import Renderer
from asyncrl.envs.rows import MissingField, find_field
from asyncrl.envs.tokens import Env, EnvGroupBuilder, RLDataset, RLDatasetBuilder
from asyncrl.errors import UserError, describe, first_cause
from asyncrl.models import hub
from asyncrl.models.files import ModelFiles
from asyncrl.types import Row


class Problems(Protocol):
    @property
    def indices(self) -> Collection[int]: ...

    def row(self, index: int) -> Row:
        """Raises `ProblemError` for one that cannot be read."""

    def where(self, index: int) -> str: ...


class Environment:
    def __init__(self, name: str, config: Config, files: ModelFiles) -> None:
        self.name, self.settings, self._config = name, config.env[name], config
        self.sampling = config.sampling_for(name)
        try:
            stop: list[str | int] = [*sorted(files.end_tokens), *self.sampling.stop]
            self.renderer = Renderer(files.tokenizer, config.template_args, self.settings.system_prompt, stop)
            self._kind = load_kind(self.settings.kind, Path(config.rollout.code_dir))
        except UserError as error:
            raise UserError(f"env.{name}: {error}") from None
        supplied = self._supplied_parameters()
        self._options = declared_options(self._kind.target, self.settings, f"env.{name}.", supplied)
        self._wanted = parameters(self._kind.target).keys() & supplied
        self._datasets: dict[bool, FlatDataset] = {}

    @classmethod
    async def load(cls, name: str, config: Config, files: ModelFiles) -> Self:
        environment = cls(name, config, files)
        if environment._is(RLDatasetBuilder):
            await environment._build_datasets()
        return environment

    @property
    def fingerprint(self) -> str:
        """Equal in processes that have the same code and, if it defines the problems, the same problems."""
        return "/".join([self._kind.source_hash, *(dataset.fingerprint for dataset in self._datasets.values())])

    @property
    def code_checksum(self) -> str:
        return hashlib.sha256(self.fingerprint.encode()).hexdigest()[:12]

    @property
    def opens_without_user_code(self) -> bool:
        return self._kind.is_builtin or not inspect.isclass(self._kind.target)

    @property
    def shuffled(self) -> bool:
        """A data set defined in code has chosen its own order."""
        return self.settings.shuffle and not self._datasets

    def open_problems(self, held_out: bool) -> Problems | None:
        if self._datasets:
            return self._datasets.get(held_out)
        key = "eval_data" if held_out else "data"
        path = getattr(self.settings, key)
        if path is None and held_out:
            return None
        if path is None:
            raise UserError(f"env.{self.name}.data is not set. Name a file with a problem in each row.")
        try:
            if self.settings.follow and not held_out:
                if path.startswith("hf://"):
                    raise UserError("a file on the hub cannot be followed. Name a folder, or remove follow.")
                return Followed(Path(path))
            return DataFile(Path(path), hub.data_files(path) if path.startswith("hf://") else ())
        except UserError as error:
            raise UserError(f"env.{self.name}.{key}: {error}") from None

    def builder(self, index: int, row_json: str, held_out: bool) -> EnvGroupBuilder:
        if self._datasets:
            return self._datasets[held_out].builder(index)
        row, size = json.loads(row_json), 1 if held_out else self._config.group_size
        if self.settings.prompt_field:
            row["prompt"] = find_field(row, [self.settings.prompt_field], "prompt_field")
        if self._is(EnvGroupBuilder):
            builder: EnvGroupBuilder = self._construct(row, size)
            return builder
        if self._is(Env) or self._is(ChatEnv):
            return RowGroup(row, size, partial(self._construct, size=size), self.renderer)
        return RowGroup(row, size, partial(function.GradedOnce, reward=self._reward), self.renderer)

    def explain(self, error: BaseException) -> str:
        """A problem's failure, for the user."""
        error = first_cause(error)
        advice = f" Set env.{self.name}.{error.setting}." if isinstance(error, MissingField) else ""
        return describe(error) + advice

    @cached_property
    def _reward(self) -> function.RewardFunction:
        return function.RewardFunction(self._kind.target, self._options)

    def _is(self, base: type) -> bool:
        return inspect.isclass(self._kind.target) and issubclass(self._kind.target, base)

    def _supplied_parameters(self) -> tuple[str, ...]:
        target, kind = self._kind.target, f'env.{self.name}.kind "{self.settings.kind}"'
        if not inspect.isclass(target):
            if not parameters(target).keys() & {"completion", "reasoning", "truncated"}:
                taken = ", ".join(parameters(target))
                raise UserError(f"{kind} takes ({taken}). Name its parameters as in reward(completion, problem).")
            return function.SUPPLIED
        if not any(map(self._is, (ChatEnv, Env, EnvGroupBuilder, RLDatasetBuilder))):
            raise UserError(f"{kind} must be a function, or a ChatEnv, Env, EnvGroupBuilder or RLDatasetBuilder.")
        if missing := sorted(target.__abstractmethods__):  # type: ignore[attr-defined]
            raise UserError(f"{kind} does not define {missing[0]}(). Add it.")
        for method in ("start", "respond", "initial_observation", "step", "make_envs", "compute_group_rewards"):
            is_ours = any(self._is(base) and hasattr(base, method) for base in (ChatEnv, Env, EnvGroupBuilder))
            if is_ours and not inspect.iscoroutinefunction(getattr(target, method)):
                raise UserError(f'{kind}: write {method}() with "async def".')
        return ("renderer", "group_size", "seed") + (() if self._is(RLDatasetBuilder) else ("problem",))

    def _construct(self, row: Row | None, size: int) -> Any:
        offered = {"problem": row, "renderer": self.renderer, "group_size": size, "seed": self._config.seed}
        return self._kind.target(**{name: offered[name] for name in self._wanted}, **self._options)

    async def _build_datasets(self) -> None:
        for key in ("data", "eval_data", "prompt_field", "follow"):
            if getattr(self.settings, key):
                raise UserError(f'Kind "{self.settings.kind}" makes its own problems. Remove env.{self.name}.{key}.')
        try:
            train, test = await self._construct(None, self._config.group_size)()
            if not isinstance(train, RLDataset):
                raise UserError("its builder must return (an RLDataset, another or None).")
            self._datasets[False] = FlatDataset(train, "training")
            if test is not None:
                self._datasets[True] = FlatDataset(test, "held-out")
        except Exception as error:
            raise UserError(f"env.{self.name}: {describe(error)}") from None
        if not self._datasets[False].indices:
            raise UserError(f"env.{self.name}: its training set is empty.")


async def load_environments(config: Config, files: ModelFiles) -> dict[str, Environment]:
    return {name: await Environment.load(name, config, files) for name in config.env}
