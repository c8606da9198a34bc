"""Reads a stage's data files: tries every row once, reports those that cannot be used, and holds some prompts out."""

import hashlib
import json
import logging
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from asyncrl.config.stages import SupervisedConfig
from asyncrl.data.chats import unread_fields
from asyncrl.data.datafile import DataFile
from asyncrl.data.rows import MissingField, normalize_row
from asyncrl.images.messages import images_of
from asyncrl.images.rows import loaded
from asyncrl.models import hub
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.plan import LazyBatches, Objective, Plan
from asyncrl.types import Message, Row
from asyncrl.weights.adapter import Attribute

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_REASONS = 8
_MAX_LOCATIONS_PER_REASON = 5
_PROGRESS_SECONDS = 30
_DEFAULT_HELD_OUT_SHARE = 0.05
_DEFAULT_HELD_OUT_LIMIT = 1000
_PROMPT_KEY_BYTES = 7
_ROWS_CHECKED_FOR_UNREAD_FIELDS = 200
_METADATA_FIELDS = {"id", "labels", "judge", "comment"}


@dataclass(frozen=True)
class Example(Generic[T]):
    """A row, converted for an objective."""

    messages: Sequence[Message]
    """Every message that was read from the row."""
    data: T
    is_truncated: bool = False


@dataclass
class Skips:
    """Counts the rows that cannot be used, by reason, and remembers where the first few are."""

    counts: Counter[str] = field(default_factory=Counter)
    _locations: dict[str, list[str]] = field(default_factory=dict)

    def add(self, where: str, error: BaseException | str) -> None:
        reason = f"{error} Set {error.setting}." if isinstance(error, MissingField) else str(error)
        if reason not in self.counts and len(self.counts) >= _MAX_REASONS:
            reason = "other faults."
        self.counts[reason] += 1
        if self.counts[reason] <= _MAX_LOCATIONS_PER_REASON:
            self._locations.setdefault(reason, []).append(where)

    def report(self, key: str, usable: int) -> int:
        """Logs the reasons under the config's `key`, and returns the count. Raises if no row is usable."""
        total = self.counts.total()
        details = ""
        for reason, count in self.counts.most_common():
            details += f"\n  {count} ({self._describe_locations(reason)}): {reason}"
        if not usable:
            raise UserError(f"{key}: none of the {total} rows can be used.{details}")
        if total:
            log.warning("%s: skipped %d of %d rows.%s", key, total, total + usable, details)
        return total

    def _describe_locations(self, reason: str) -> str:
        """Returns text such as "train.jsonl line 3, 7, ..."."""
        first, *others = self._locations[reason]
        shared_prefix = first.rpartition(" ")[0] + " "
        parts = [first, *(location.removeprefix(shared_prefix) for location in others)]
        if self.counts[reason] > _MAX_LOCATIONS_PER_REASON:
            parts.append("...")
        return ", ".join(parts)


def open_data(path: str, key: str) -> DataFile:
    """Opens a file, a folder or an hf:// address, with a table's cells as text. Errors name the config's `key`."""
    try:
        files = hub.data_files(path) if path.startswith("hf://") else ()
        return DataFile(Path(path), files, typed=False)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def prompt_key(messages: Sequence[Message]) -> int:
    """Returns the hash that decides whether a row is held out.

    It covers the user's first message, ignoring case and spacing, so a chat lands on the same side as its own prefixes.
    If there are images it covers only those, so all questions about one image land on the same side.
    """
    first = next((message["content"] for message in messages if message["role"] == "user"), "")
    parts = sorted(set(images_of(messages))) or first.casefold().split()
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:_PROMPT_KEY_BYTES])


def held_out_keys(keys: set[int], share: float | None) -> set[int]:
    """Returns the prompt keys to hold out, leaving at least one on each side. A share of None means the default.

    Each prompt's own hash decides, so a longer file, or another stage's, holds out the same prompts.
    """
    fewest_keys = 1 / _DEFAULT_HELD_OUT_SHARE if share is None else 2
    if share == 0 or len(keys) < fewest_keys:
        return set()
    if share is None:
        share = _DEFAULT_HELD_OUT_SHARE
    threshold = share * 256**_PROMPT_KEY_BYTES
    held_out = {key for key in keys if key < threshold} or {min(keys)}
    return held_out - {max(keys)}


class _UsableRow(NamedTuple):
    row_index: int
    prompt_key: int
    checksum: int


class _ExampleFile(Generic[T]):
    """The rows that `make_example` accepts, in the file that the config names under `key`."""

    def __init__(
        self, config: SupervisedConfig, files: ModelFiles, key: str, make_example: Callable[[Row], Example[T]]
    ) -> None:
        self._config = config
        self._accepts_images = files.images.is_supported
        self._make_example = make_example
        self.file = open_data(getattr(config, key), key)
        self.rows: list[_UsableRow] = []
        self.skipped = self._try_every_row(key)

    def batches(self, rows: Sequence[_UsableRow]) -> LazyBatches[T]:
        checksums = np.array([row.checksum for row in rows], "<u4")
        indices = [row.row_index for row in rows]
        return LazyBatches(indices, self._load, zlib.crc32(checksums.tobytes()), self._config)

    def _try_every_row(self, key: str) -> int:
        """Fills `rows`, warns of what will not be trained on, and returns the number of rows skipped."""
        skips = Skips()
        truncated = 0
        unread: set[str] = set()
        logged_at = time.monotonic()
        for index in self.file.indices:
            try:
                row = self._row(index)
                example = self._make_example(row)
            except ProblemError as error:
                skips.add(self.file.where(index), error)
                continue
            checksum = zlib.crc32(json.dumps(row).encode())
            self.rows.append(_UsableRow(index, prompt_key(example.messages), checksum))
            if example.is_truncated:
                truncated += 1
            if len(self.rows) <= _ROWS_CHECKED_FOR_UNREAD_FIELDS:
                unread.update(unread_fields(row, example.messages))
            if time.monotonic() - logged_at > _PROGRESS_SECONDS:
                log.info("%s: read %d of %d rows.", key, index, len(self.file.indices))
                logged_at = time.monotonic()

        skipped = skips.report(key, len(self.rows))
        unread -= _METADATA_FIELDS | {name.lower() for name in self._config.image_fields}
        if unread:
            log.warning("%s: the model is not shown these fields: %s.", key, ", ".join(sorted(unread)))
        if truncated:
            log.warning("%s: %d rows are cut short. Raise max_length, if the model's context allows.", key, truncated)
        return skipped

    def _load(self, index: int) -> T:
        return self._make_example(self._row(index)).data

    def _row(self, index: int) -> Row:
        row = normalize_row(self.file.row(index), self._config.prompt_field, self._config.reply_field)
        folder = self.file.file_of(index).parent
        return loaded(row, folder, self._config.image_fields, self._accepts_images)


@dataclass(frozen=True)
class Splits(Generic[T]):
    """A supervised stage's training and held-out data."""

    train: LazyBatches[T]
    held_out: LazyBatches[T] | None
    skipped: int
    encodings: dict[Path, str]

    def plan(self, objective: Objective, attributes: Sequence[Attribute] = ()) -> Plan:
        return Plan(objective, self.train, self.held_out, attributes, self.skipped, self.encodings)


def load_splits(config: SupervisedConfig, files: ModelFiles, make_example: Callable[[Row], Example[T]]) -> Splits[T]:
    """Reads `data`, and takes the held-out rows from `eval_data`, or else from a share of the prompts in `data`."""
    data = _ExampleFile(config, files, "data", make_example)
    keys = {row.prompt_key for row in data.rows}
    limit = config.eval.limit

    if config.eval_data and limit != 0:
        eval_data = _ExampleFile(config, files, "eval_data", make_example)
        if leaked := [row for row in eval_data.rows if row.prompt_key in keys]:
            log.warning(
                "eval_data: %d of its %d rows have a prompt that is trained on.", len(leaked), len(eval_data.rows)
            )
        return Splits(
            train=data.batches(data.rows),
            held_out=eval_data.batches(eval_data.rows[:limit]),
            skipped=data.skipped + eval_data.skipped,
            encodings=data.file.encodings | eval_data.file.encodings,
        )

    share = 0 if limit == 0 and config.held_out is None else config.held_out
    held_out = held_out_keys(keys, share)
    if config.held_out and not held_out:
        log.warning("held_out: every row has the same first message or images, so none is held out. Set eval_data.")
    if limit is None:
        limit = _DEFAULT_HELD_OUT_LIMIT
    train_rows = [row for row in data.rows if row.prompt_key not in held_out]
    held_out_rows = [row for row in data.rows if row.prompt_key in held_out][:limit]
    return Splits(
        train=data.batches(train_rows),
        held_out=data.batches(held_out_rows) if held_out_rows else None,
        skipped=data.skipped,
        encodings=data.file.encodings,
    )
