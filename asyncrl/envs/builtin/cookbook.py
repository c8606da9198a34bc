"""A Tinker Cookbook `RLDatasetBuilder`, unchanged. Its own code plays each group, and samples from our engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.validation import parameters
from asyncrl.envs.kinds import load_kind
from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from asyncrl.runtime.errors import UserError, suggestion


@dataclass(frozen=True)
class Cookbook(RLDatasetBuilder):
    config: Config
    builder: str
    args: dict[str, Any] = field(default_factory=dict)

    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        if find_spec("tinker_cookbook") is None:
            raise UserError("kind \"cookbook\" needs an extra. In asyncrl's folder: pip install '.[cookbook]'")
        if ":" not in self.builder:
            raise UserError(f'builder is "{self.builder}". Write it as "package.module:Name" or "file.py:Name".')
        kind = load_kind(self.builder, Path(self.config.rollout.code_dir))
        train, test = await kind.target(**self._arguments(kind.target))()
        return _Dataset(train, kind.source_hash), None if test is None else _Dataset(test, kind.source_hash)

    def _arguments(self, builder: Any) -> dict[str, Any]:
        """Those that the run has already stated are filled in."""
        config, declared = self.config, parameters(builder)
        stated: dict[str, Any] = dict.fromkeys(
            ("model_name", "model_name_for_tokenizer"), config.rollout.model_path or config.model
        )
        stated |= dict.fromkeys(("group_size", "train_group_size"), config.group_size)
        stated |= {"batch_size": config.groups_per_step, "seed": config.seed}
        arguments = {name: stated[name] for name in stated.keys() & declared.keys()} | self.args
        for name in arguments.keys() - declared.keys():
            raise UserError(f'{self.builder} takes no "{name}". {suggestion(name, declared)}')
        for name, parameter in declared.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise UserError(f'{self.builder} needs "{name}". Add it to the table args.')
        return arguments


@dataclass(frozen=True)
class _Dataset(RLDataset):
    theirs: Any
    source_hash: str

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        from asyncrl.envs.cookbook_group import CookbookGroup

        return [CookbookGroup(builder) for builder in self.theirs.get_batch(index)]

    def __len__(self) -> int:
        return len(self.theirs)


KIND = Cookbook
