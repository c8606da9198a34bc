"""One [env.NAME] table, loaded: whichever way it was written, it turns a problem into a group builder."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from asyncrl.config import Config
from asyncrl.data.datafile import DataFile
from asyncrl.data.followed import Followed
from asyncrl.data.rows import Fields, find_field
from asyncrl.envs.aux_models.provider import ModelProvider
from asyncrl.envs.aux_models.registry import AuxModels
from asyncrl.envs.budget import Budget
from asyncrl.envs.dataset import FlatDataset
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.function import GradedOnce, RewardFunction
from asyncrl.envs.games.game import Game
from asyncrl.envs.games.group import GameGroup
from asyncrl.envs.groups import RowGroup
from asyncrl.envs.numbered import Numbered
from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from asyncrl.models import hub
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError, describe
from asyncrl.types import Row

_NEEDING_EXTRAS = ("cookbook", "textarena")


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
            self.renderer = Renderer.of(
                files, config.template_args, self.settings.system_prompt, self.sampling.stop, self.sampling.history
            )
        except UserError as error:
            raise UserError(f"env.{name}: {error}") from None
        self.code = EnvCode(name, self.settings, Path(config.rollout.code_dir))
        self._cast = AuxModels.of(self.code, self.sampling, self.renderer)
        self._base = self._cast.base(self.sampling.max_tokens, config.eval.temperature)
        self._reward = RewardFunction(self.code) if self.code.is_function else None
        if not self._reward:
            self._refuse_what_only_a_function_has()
        self.turns = asyncio.Semaphore(self.settings.concurrency or config.rollout.max_groups)
        self._datasets: dict[bool, FlatDataset] = {}

    @classmethod
    async def load(cls, name: str, config: Config, files: ModelFiles) -> Self:
        environment = cls(name, config, files)
        if environment.code.is_a(RLDatasetBuilder):
            await environment._build_datasets()
        return environment

    @property
    def fingerprint(self) -> str:
        """Equal in processes that have the same code and, if it defines the problems, the same problems."""
        return "/".join([self.code.fingerprint, *(dataset.fingerprint for dataset in self._datasets.values())])

    @property
    def code_checksum(self) -> str:
        return hashlib.sha256(self.fingerprint.encode()).hexdigest()[:12]

    @property
    def opens_without_user_code(self) -> bool:
        return self.code.is_function or (self.code.kind.is_builtin and self.settings.kind not in _NEEDING_EXTRAS)

    @property
    def is_full(self) -> bool:
        """Whether a group or a reply would have to wait for its turn."""
        return self.turns.locked() or self._cast.is_full or (self._reward is not None and self._reward.is_full)

    @property
    def shuffled(self) -> bool:
        """A data set defined in code has chosen its own order."""
        return self.settings.shuffle and not self._datasets

    def budget(self, context: int) -> Budget:
        return Budget(self.sampling, context, self.renderer.images)

    def open_problems(self, held_out: bool) -> Problems | None:
        if self._datasets:
            return self._datasets.get(held_out)
        key = "eval_data" if held_out else "data"
        path = getattr(self.settings, key)
        if path is None and self.settings.data is None and (make := self._numbered_row()):
            if self.settings.follow:
                raise UserError(f"env.{self.name}.follow needs data. Name a folder, or remove it.")
            return Numbered(make, held_out)
        if path is None and held_out:
            return None
        if path is None:
            raise UserError(f"env.{self.name}.data is not set. Name a file with a problem in each row.")
        typed = not self.settings.text_cells
        try:
            if self.settings.follow and not held_out:
                if path.startswith("hf://"):
                    raise UserError("a file on the hub cannot be followed. Name a folder, or remove follow.")
                return Followed(Path(path), typed)
            return DataFile(Path(path), hub.data_files(path) if path.startswith("hf://") else (), typed)
        except UserError as error:
            raise UserError(f"env.{self.name}.{key}: {error}") from None

    def builder(self, index: int, row_json: str, held_out: bool, draw: str = "") -> EnvGroupBuilder:
        """`draw` tells apart the times that a problem is played."""
        if self._datasets:
            return self._datasets[held_out].builder(index)
        row, size = Fields(json.loads(row_json)), 1 if held_out else self._config.group_size
        if self.settings.prompt_field:
            row["prompt"] = find_field(row, [self.settings.prompt_field], "prompt_field")
        make = partial(self._construct, size=size)
        if self.code.is_a(EnvGroupBuilder):
            builder: EnvGroupBuilder = make(row)
            return builder
        if self.code.is_a(Game):
            seed = f"held out/{index}" if held_out else f"{self._config.seed}/{index}/{draw}"
            return GameGroup(row, size, make, self.code, self._cast.players, self.renderer, held_out, seed)
        if self._reward:
            make = partial(GradedOnce, binding=self.code, reward=self._reward)
        return RowGroup(row, size, make, self.renderer, self.code.tools, self.code.options)

    @asynccontextmanager
    async def running(self, host: ModelProvider | None = None) -> AsyncIterator[None]:
        """Set up, for as long as it is played. Without a host, what needs a model's weights fails when it is used."""
        async with self._cast.running(host), self._reward.running() if self._reward else self.code.set_up():
            yield

    def explain(self, error: BaseException) -> str:
        return self.code.explain(error)

    def _refuse_what_only_a_function_has(self) -> None:
        keys = [key for key in ("graders", "grader_timeout") if getattr(self.settings, key)]
        for key in (*keys, *(f"rewards.{part}" for part in self.settings.rewards if part != "length")):
            raise UserError(f'env.{self.name}.{key} is for a reward function, and "{self.settings.kind}" is a class.')

    def _numbered_row(self) -> Callable[[int], Row] | None:
        if hook := self.code.hooks.get("problem"):
            return lambda number: self.code.call(hook, number=number)
        return (lambda number: {"number": number}) if self.code.is_a(Game) and not self.code.wants("judge") else None

    def _construct(self, row: Row | None, size: int) -> Any:
        offered = {"renderer": self.renderer, "group_size": size, "seed": self._config.seed}
        offered |= {} if row is None else {"problem": row}
        offered |= {"config": self._config, "base": self._base} if self.code.kind.is_builtin else {}
        return self.code.call(self.code.target, **offered)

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
