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
from asyncrl.stages.tokenizing import renderer_for
from asyncrl.training.data import validate_data


async def plan(config: SftConfig, files: ModelFiles) -> Plan:
    """Constructs the user's builder, calls it, and tries its first batch."""
    available = {
        "renderer": renderer_for(config, files),
        "tokenizer": files.tokenizer,
        "batch_size": config.batch_size,
        "seed": config.seed,
    }
    with _as_user_error("builder"):
        kind = load_kind(str(config.builder), Path.cwd())
        options = declared_options(kind.target, OpenSection(**config.options), "options.", available)
        requested = {name: available[name] for name in available.keys() & parameters(kind.target)}
        builder = kind.target(**options, **requested)
        datasets = builder()
        if inspect.isawaitable(datasets):
            datasets = await datasets
        is_pair = isinstance(datasets, tuple) and len(datasets) == 2
        if not (is_pair and hasattr(datasets[0], "get_batch") and len(datasets[0])):
            raise UserError("it must return (a SupervisedDataset that is not empty, another or None).")
        train_dataset, test_dataset = datasets
        train = _DatasetBatches(train_dataset, files, kind.source_hash)
        held_out = _DatasetBatches(test_dataset, files, kind.source_hash) if test_dataset else None
    train.take(0, 0)
    return Plan(SFTObjective(config.optimizer), train, None if config.eval.limit == 0 else held_out)


class _DatasetBatches:
    """A user's `SupervisedDataset` as `Batches`. Its items are whole batches, so a step takes one."""

    size = 1

    def __init__(self, dataset: Any, files: ModelFiles, source_hash: str) -> None:
        self._dataset = dataset
        self._files = files
        self._next_epoch = 0
        self.count = len(dataset)
        self.checksum = zlib.crc32(f"{source_hash}/{self.count}".encode())

    def take(self, epoch: int | None, start: int) -> Batch:
        with _as_user_error(f"builder, batch {start}"):
            if epoch is not None:
                self._advance_to(epoch)
            data = validate_data(self._dataset.get_batch(start), ["weights"], self._files)
            return [[datum] for datum in data]

    def _advance_to(self, epoch: int) -> None:
        """Calls `set_epoch` for every epoch up to this one, because each may shuffle the order that the last left."""
        while self._next_epoch <= epoch:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(seed=self._next_epoch)
            self._next_epoch += 1


@contextmanager
def _as_user_error(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{subject}: {describe(error)}") from None
