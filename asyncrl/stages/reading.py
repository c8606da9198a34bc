"""A stage's files: every row tried once, those that cannot be used counted, and some prompts held out."""

import hashlib
import json
import logging
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from asyncrl.config.stages import SupervisedConfig
from asyncrl.data.chats import tidied, unread_fields
from asyncrl.data.datafile import DataFile
from asyncrl.data.rows import MissingField
from asyncrl.images.messages import images_of
from asyncrl.images.rows import loaded
from asyncrl.models import hub
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.plan import Picked
from asyncrl.types import Message, Row

log = logging.getLogger(__name__)

T = TypeVar("T")

_PLACES, _REASONS, _PROGRESS_SECONDS = 5, 8, 30
_USUAL_SHARE, _USUAL_LIMIT, _SURVEYED = 0.05, 1000, 200
_MARKS = {"id", "labels", "judge", "comment"}  # which are about a row, and no part of it


@dataclass(frozen=True)
class Example(Generic[T]):
    """A row, as an objective takes it."""

    messages: Sequence[Message]  # all that was read
    content: T
    is_cut: bool = False


@dataclass
class Skips:
    counts: Counter[str] = field(default_factory=Counter)
    _places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, where: str, error: BaseException | str) -> None:
        reason = f"{error} Set {error.setting}." if isinstance(error, MissingField) else str(error)
        if reason not in self.counts and len(self.counts) >= _REASONS:
            reason = "other faults."
        self.counts[reason] += 1
        if self.counts[reason] <= _PLACES:
            self._places.setdefault(reason, []).append(where)

    def report(self, key: str, usable: int) -> int:
        """Gives how many were skipped. Raises if all were."""
        total = self.counts.total()
        lines = "".join(f"\n  {count} ({self._where(reason)}): {reason}" for reason, count in self.counts.most_common())
        if not usable:
            raise UserError(f"{key}: none of the {total} rows can be used.{lines}")
        if total:
            log.warning("%s: skipped %d of %d rows.%s", key, total, total + usable, lines)
        return total

    def _where(self, reason: str) -> str:
        first, *rest = self._places[reason]
        file = first.rpartition(" ")[0] + " "
        return ", ".join(
            [first, *(place.removeprefix(file) for place in rest), *["..."] * (self.counts[reason] > _PLACES)]
        )


def open_data(path: str, key: str) -> DataFile:
    try:
        return DataFile(Path(path), hub.data_files(path) if path.startswith("hf://") else (), typed=False)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def prompt_key(messages: Sequence[Message]) -> int:
    """Of the user's first message, whatever its case and spacing: so a chat goes where its own beginnings do.

    Where there are images it is of those alone, so that all questions on one picture go to one side.
    """
    first = next((message["content"] for message in messages if message["role"] == "user"), "")
    words = sorted(set(images_of(messages))) or first.casefold().split()
    return int.from_bytes(hashlib.sha256(json.dumps(words).encode()).digest()[:7])


def held_out_keys(keys: set[int], share: float | None) -> set[int]:
    """Each prompt's own hash decides, so that more rows, or another stage's file, hold out the same ones."""
    if share == 0 or len(keys) < (1 / _USUAL_SHARE if share is None else 2):
        return set()
    return ({key for key in keys if key < (share or _USUAL_SHARE) * 2**56} or {min(keys)}) - {max(keys)}


class Rows(Generic[T]):
    """The usable rows of one file."""

    def __init__(self, config: SupervisedConfig, sees: bool, key: str, read: Callable[[Row], Example[T]]) -> None:
        self._sees = sees
        self._config, self._read, self._file = config, read, open_data(getattr(config, key), key)
        self.found: list[tuple[int, int, int]] = []  # each one's index, its prompt's key, and its checksum
        skips, cut, unread, said = Skips(), 0, set[str](), time.monotonic()
        for index in self._file.indices:
            try:
                example = read(row := self._row(index))
            except ProblemError as error:
                skips.add(self._file.where(index), error)
                continue
            self.found.append((index, prompt_key(example.messages), zlib.crc32(json.dumps(row).encode())))
            cut += example.is_cut
            unread.update(unread_fields(row, example.messages) if len(self.found) <= _SURVEYED else ())
            if time.monotonic() - said > _PROGRESS_SECONDS:
                log.info("%s: read %d of %d rows.", key, index, len(self._file.indices))
                said = time.monotonic()
        self.skipped = skips.report(key, len(self.found))
        if unread := unread - _MARKS - set(map(str.lower, config.image_fields)):
            log.warning("%s: the model is not shown these fields: %s.", key, ", ".join(sorted(unread)))
        if cut:
            log.warning("%s: %d rows are cut short. Raise max_length, if the model's context allows.", key, cut)

    def picked(self, wanted: Callable[[int], bool], limit: int | None = None) -> Picked[T]:
        """Those whose prompt's key is wanted."""
        chosen = [(index, checksum) for index, key, checksum in self.found if wanted(key)][:limit]
        checksum = zlib.crc32(np.array([checksum for _, checksum in chosen], "<u4").tobytes())
        return Picked([index for index, _ in chosen], self._content, checksum, self._config)

    def _content(self, index: int) -> T:
        return self._read(self._row(index)).content

    def _row(self, index: int) -> Row:
        row = tidied(self._file.row(index), self._config.prompt_field, self._config.reply_field)
        return loaded(row, self._file.file_of(index).parent, self._config.image_fields, self._sees)


def split(
    config: SupervisedConfig, files: ModelFiles, read: Callable[[Row], Example[T]]
) -> tuple[Picked[T], Picked[T] | None, int]:
    """Gives the training rows, any held-out ones, and how many were skipped."""
    rows, limit = Rows(config, files.images.sees, "data", read), config.eval.limit
    keys, skipped = {key for _, key, _ in rows.found}, rows.skipped
    if config.eval_data and limit != 0:
        others = Rows(config, files.images.sees, "eval_data", read)
        if shared := sum(key in keys for _, key, _ in others.found):
            log.warning("eval_data: %d of its %d rows have a prompt that is trained on.", shared, len(others.found))
        return rows.picked(lambda key: True), others.picked(lambda key: True, limit), skipped + others.skipped
    apart = held_out_keys(keys, 0 if limit == 0 and config.held_out is None else config.held_out)
    if config.held_out and not apart:
        log.warning("held_out: every row has the same first message or images, so none is held out. Set eval_data.")
    held_out = rows.picked(lambda key: key in apart, _USUAL_LIMIT if limit is None else limit)
    return rows.picked(lambda key: key not in apart), held_out if held_out.count else None, skipped
