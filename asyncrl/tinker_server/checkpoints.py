"""The server's folder, which holds all that outlives it.

The checkpoint tinker://RUN/KIND/NAME is the PEFT folder RUN/KIND/NAME. It appears whole or not at all, and one that is
overwritten stays until its replacement is whole. Names that begin with a dot are the store's own.
"""

import logging
import re
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from asyncrl.runtime.errors import UserError, shortened
from asyncrl.runtime.files import recover_folder, replace_folder, sync_folder, write_atomically
from asyncrl.tinker_server.errors import NotFound

log = logging.getLogger(__name__)

STATE = "weights"
FOR_SAMPLER = "sampler_weights"
EXTERNAL = "external_weights"
CHECKPOINT_TYPES = {STATE: "training", FOR_SAMPLER: "sampler", EXTERNAL: "external"}

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.=:-]{0,199}")
_RUN_FILE = "run.json"
_CHECKPOINT_FILE = "checkpoint.json"
_REPLACED = ".replaced-"


def now() -> datetime:
    return datetime.now(UTC)


def expiry(ttl_seconds: int | None) -> datetime | None:
    return None if ttl_seconds is None else now() + timedelta(seconds=ttl_seconds)


class RunRecord(BaseModel):
    """The contents of run.json."""

    format: Literal[1] = 1
    base_model: str
    lora_rank: int | None = None
    time: AwareDatetime = Field(default_factory=now)
    user_metadata: dict[str, str] | None = None


class CheckpointRecord(BaseModel):
    """The contents of checkpoint.json."""

    format: Literal[1] = 1
    time: AwareDatetime = Field(default_factory=now)
    expires_at: AwareDatetime | None = None
    user_metadata: dict[str, str] | None = None


Record = TypeVar("Record", RunRecord, CheckpointRecord)


@dataclass(frozen=True)
class TinkerPath:
    """The name of a checkpoint. No part of it has a slash or begins with a dot."""

    run: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        for part in (self.run, self.name):
            _require_name(part)
        if self.kind not in CHECKPOINT_TYPES:
            raise UserError(f"The middle of a tinker:// path is one of {', '.join(CHECKPOINT_TYPES)}.")

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.removeprefix("tinker://").split("/")
        if not text.startswith("tinker://") or len(parts) != 3:
            raise UserError(f'"{shortened(text, 300)}" is not of the form tinker://RUN/weights/NAME.')
        return cls(*parts)

    def __str__(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"


class CheckpointStore:
    """Reads and writes the folder. Its methods block, and any thread may call them."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.scratch = self.root / ".scratch"
        """Holds what a restart does not need."""
        self._renaming = threading.Lock()

    def recover(self) -> None:
        """Undoes what a crash left half done. Call it once, before anything else."""
        with _writing(self.root):
            for replaced in self.root.glob(f"*/*/{_REPLACED}*"):
                recover_folder(replaced.with_name(replaced.name.removeprefix(_REPLACED)), replaced)
                shutil.rmtree(replaced, ignore_errors=True)
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()

    def add_run(self, run: str, record: RunRecord) -> None:
        folder = self._inside(run)
        with _writing(folder):
            folder.mkdir(exist_ok=True)
            write_atomically(folder / _RUN_FILE, record.model_dump_json(indent=2).encode())
            sync_folder(self.root)

    def run(self, run: str) -> RunRecord | None:
        """Returns a run's record, or None for a folder of adapters that the user has put here."""
        folder = self._inside(run)
        if not folder.is_dir():
            raise NotFound(f'This server has no training run "{run}".')
        return _read(RunRecord, folder / _RUN_FILE)

    def runs(self) -> list[str]:
        """Returns the ids of all runs, the one that changed last first."""
        folders = [each for each in self.root.iterdir() if _NAME.fullmatch(each.name) and each.is_dir()]
        return [each.name for each in sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)]

    def write(self, path: TinkerPath, files: Mapping[str, bytes], record: CheckpointRecord, overwrite: bool) -> None:
        folder = self._inside(path.run, path.kind, path.name)
        if folder.exists() and not overwrite:
            raise UserError(f"{path} is there already. Choose another name, or pass overwrite=True.")
        staged = self.scratch / secrets.token_hex(8)
        replaced = folder.with_name(_REPLACED + path.name)
        try:
            with _writing(folder):
                staged.mkdir(parents=True)
                for name, content in {**files, _CHECKPOINT_FILE: record.model_dump_json(indent=2).encode()}.items():
                    write_atomically(staged / name, content)
                folder.parent.mkdir(parents=True, exist_ok=True)
                with self._renaming:
                    replace_folder(folder, staged, replaced)
                sync_folder(folder.parent.parent)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def folder(self, path: TinkerPath) -> Path:
        """Returns the folder of a checkpoint that exists."""
        folder = self._inside(path.run, path.kind, path.name)
        with self._renaming:
            if not folder.is_dir():
                raise NotFound(f"This server has no checkpoint {path}. It may have expired, or be another server's.")
        return folder

    def record(self, path: TinkerPath) -> CheckpointRecord:
        """Returns a checkpoint's record. A PEFT folder that the user has put here gets one from its time."""
        folder = self.folder(path)
        changed = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
        return _read(CheckpointRecord, folder / _CHECKPOINT_FILE) or CheckpointRecord(time=changed)

    def checkpoints(self, run: str) -> dict[TinkerPath, CheckpointRecord]:
        """Returns a run's checkpoints, the newest first. One that cannot be read is left out, with a warning."""
        records = {}
        for kind in CHECKPOINT_TYPES:
            for folder in self._inside(run).glob(f"{kind}/[!.]*/"):
                try:
                    path = TinkerPath(run, kind, folder.name)
                    records[path] = self.record(path)
                except (UserError, OSError) as error:
                    log.warning("%s is not listed: %s", folder, error)
        return dict(sorted(records.items(), key=lambda item: item[1].time, reverse=True))

    def newest(self, run: str, kind: str) -> TinkerPath | None:
        return next((path for path in self.checkpoints(run) if path.kind == kind), None)

    def set_expiry(self, path: TinkerPath, expires_at: datetime | None) -> None:
        record = self.record(path).model_copy(update={"expires_at": expires_at})
        file = self.folder(path) / _CHECKPOINT_FILE
        with _writing(file), self._renaming:
            write_atomically(file, record.model_dump_json(indent=2).encode())

    def delete(self, path: TinkerPath) -> None:
        folder = self.folder(path)
        deleted = self.scratch / secrets.token_hex(8)
        with _writing(folder), self._renaming:
            folder.rename(deleted)
        shutil.rmtree(deleted, ignore_errors=True)

    def delete_expired(self) -> None:
        for run in self.runs():
            with suppress(UserError):  # A client has just deleted it, or the run is a link to another folder.
                for path, record in self.checkpoints(run).items():
                    if record.expires_at and record.expires_at < now():
                        self.delete(path)
                        log.info("%s has reached the end of its ttl_seconds, and is deleted.", path)

    def _inside(self, *names: str) -> Path:
        for name in names:
            _require_name(name)
        path = self.root.joinpath(*names)
        if path.resolve() != path:
            raise UserError(f"{'/'.join(names)} is a link, which the server does not follow. Copy the folder instead.")
        return path


def _require_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        advice = "Use up to 200 ASCII letters, digits and _ . = : -, and begin with a letter or a digit."
        raise UserError(f'"{shortened(name, 300)}" is not a valid name. {advice}')


def _read(schema: type[Record], file: Path) -> Record | None:
    try:
        return schema.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except (ValidationError, OSError):
        raise UserError(f"{file} is damaged, or from a later asyncrl. Delete it: the weights do not need it.") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
