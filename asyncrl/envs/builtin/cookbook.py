"""Runs a Tinker Cookbook `RLDatasetBuilder` unchanged. Its own code rolls out each group, with asyncrl's engine."""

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
    """Constructs the Cookbook class that `builder` names, with `args`, and wraps its data sets."""

    config: Config
    builder: str
    args: dict[str, Any] = field(default_factory=dict)

    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        if find_spec("tinker_cookbook") is None:
            raise UserError("kind \"cookbook\" needs an extra. In asyncrl's folder: pip install '.[cookbook]'")
        if ":" not in self.builder:
            raise UserError(f'builder is "{self.builder}". Write it as "package.module:Name" or "file.py:Name".')
        kind = load_kind(self.builder, Path(self.config.rollout.code_dir))
        dataset_builder = kind.target(**self._arguments(kind.target))
        train, held_out = await dataset_builder()
        if held_out is not None:
            held_out = _CookbookDataset(held_out, kind.source_hash)
        return _CookbookDataset(train, kind.source_hash), held_out

    def _arguments(self, builder_class: Any) -> dict[str, Any]:
        """Returns `args`, and the run's own values for the other parameters that the config already decides."""
        model = self.config.rollout.model_path or self.config.model
        from_config = {
            "model_name": model,
            "model_name_for_tokenizer": model,
            "group_size": self.config.group_size,
            "train_group_size": self.config.group_size,
            "batch_size": self.config.groups_per_step,
            "seed": self.config.seed,
        }
        declared = parameters(builder_class)
        arguments = {name: value for name, value in from_config.items() if name in declared} | self.args
        for name in arguments:
            if name not in declared:
                raise UserError(f'{self.builder} takes no "{name}". {suggestion(name, declared)}')
        for name, parameter in declared.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise UserError(f'{self.builder} needs "{name}". Add it to the table args.')
        return arguments


@dataclass(frozen=True)
class _CookbookDataset(RLDataset):
    dataset: Any
    source_hash: str  # `FlatDataset` adds it to the fingerprint.

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        from asyncrl.envs.cookbook_group import CookbookGroup  # This imports the Cookbook, which is optional.

        return [CookbookGroup(builder) for builder in self.dataset.get_batch(index)]

    def __len__(self) -> int:
        return len(self.dataset)


KIND = Cookbook
