"""SFT on the batches of a user's `SupervisedDatasetBuilder`."""

import inspect
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asyncrl.config.section import OpenSection
from asyncrl.config.stages import SftConfig
from asyncrl.config.validation import declared_options, parameters
from asyncrl.envs.kinds import load_kind
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, describe
from asyncrl.stages.objectives import Batch, SFTObjective
from asyncrl.stages.plan import Plan
from asyncrl.stages.sft import renderer_for
from asyncrl.training.data import checked


async def plan(config: SftConfig, files: ModelFiles) -> Plan:
    offered = {"renderer": renderer_for(config, files), "tokenizer": files.tokenizer}
    offered |= {"batch_size": config.batch_size, "seed": config.seed}
    with _explained("builder"):
        kind = load_kind(str(config.builder), Path.cwd())
        options = declared_options(kind.target, OpenSection(**config.options), "options.", offered)
        built = kind.target(**options, **{name: offered[name] for name in offered.keys() & parameters(kind.target)})()
        sets = await built if inspect.isawaitable(built) else built
        if not (isinstance(sets, tuple) and len(sets) == 2 and hasattr(sets[0], "get_batch") and len(sets[0])):
            raise UserError("it must return (a SupervisedDataset that is not empty, another or None).")
        train, test = (_Built(each, files, kind.source_hash) if each else None for each in sets)
    assert train
    train.take(0, 0)
    return Plan(SFTObjective(config.optimizer), train, None if config.eval.limit == 0 else test)


class _Built:
    size = 1

    def __init__(self, dataset: Any, files: ModelFiles, source_hash: str) -> None:
        self._dataset, self._files, self.count = dataset, files, len(dataset)
        self._epoch: int | None = None
        self.checksum = zlib.crc32(f"{source_hash}/{self.count}".encode())

    def take(self, epoch: int | None, start: int) -> Batch:
        with _explained(f"builder, batch {start}"):
            # Every epoch's call is made, since a data set may shuffle the order that the last one left.
            for begun in range(0 if self._epoch is None else self._epoch + 1, 0 if epoch is None else epoch + 1):
                getattr(self._dataset, "set_epoch", lambda seed: None)(seed=begun)
                self._epoch = begun
            return [[datum] for datum in checked(self._dataset.get_batch(start), ["weights"], self._files)]


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{subject}: {describe(error)}") from None
