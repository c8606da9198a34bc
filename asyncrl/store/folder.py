"""The layout of a run folder, and the lock that lets only one learner write there."""

import fcntl
import os
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import tomli_w
import zstandard

from asyncrl.config import Config
from asyncrl.config.loading import load_any
from asyncrl.config.schema import Common
from asyncrl.config.stages import StageConfig
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.store.schema import FORMAT_VERSION, connect, ledger_advice

RESUME_ADVICE = "Run the command that trains this run again, which writes it anew."

# Half of a TOML file is often valid TOML, so a config says how it ends. One from the first release does not.
_END_LINE = "# end"
_END_NOTICE = f'# This file is whole if it has the line "{_END_LINE}".'
_LOCK_ATTEMPTS = 3
_LOCK_RETRY_SECONDS = 0.05


class RunFolder:
    """The paths of everything in one run's folder."""

    def __init__(self, path: Path | str) -> None:
        path = Path(path)
        self.path = path
        self.ledger = path / "ledger.sqlite"
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.changes = path / "changes.jsonl"
        self.adapter = path / "adapter"
        self.best = path / "best"
        self.start = path / "start"
        self.checkpoints = path / "checkpoints"
        self.evaluating = path / "evaluating"
        self.control = path / "control"
        self.logs = path / "logs"
        self.status = path / "status.json"
        self.tokenizer = path / "tokenizer.json.zst"
        self._lock_file = path / "learner.lock"

    @classmethod
    def existing(cls, path: Path) -> Self:
        """Returns the run at `path`, and refuses a folder that holds none."""
        folder = cls(path.absolute())
        folder.require_ledger_if_run()
        has_begun = folder.config.exists() or folder.adapter.exists()
        if not (folder.ledger.exists() and has_begun):
            raise UserError(f"There is no run in {path}. Name a run's run_dir. A new one is there once it has loaded.")
        return folder

    def learner_key(self, config: Config) -> Path:
        return Path(config.learner.key or self.path / "learner.key")

    def worker_key(self, config: Config) -> Path:
        return self.learner_key(config).with_name("worker.key")

    def require_ledger_if_run(self) -> None:
        """Refuses a run that has lost its ledger. Any folder that never held a run passes."""
        has_results = any(path.exists() for path in (self.metrics, self.status, self.checkpoints))
        if has_results and self.config.exists() and not self.ledger.exists():
            raise UserError(f"{self.ledger} is missing. {ledger_advice(self.ledger)}")

    def require_usable(self) -> None:
        """Refuses a folder that is not a run's, if it holds anything that a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir {self.path} is a file. Name a folder.")
        self.require_ledger_if_run()
        files = (self.config, self.metrics, self.changes, self.status)
        folders = (self.adapter, self.best, self.start, self.checkpoints, self.evaluating)
        for entry in (*files, *folders):
            if entry.exists() and not self.ledger.exists():
                raise UserError(f"run_dir {self.path} holds {entry.name} but no run's ledger. Name a new folder.")

    @contextmanager
    def claim(self, advice: str = "Stop it, or set another run_dir.") -> Iterator[None]:
        """Holds the folder's exclusive lock. The operating system releases it however the process ends.

        The folder itself is locked, because the lock file could be deleted. The file is locked too, because on NFS
        only that lock reaches other machines.
        """
        self.require_usable()
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                _lock_exclusively(stack.enter_context(_opened(self._lock_file, os.O_WRONLY | os.O_CREAT)))
                try:
                    _lock_exclusively(stack.enter_context(_opened(self.path)))
                except OSError as error:  # Some file systems cannot lock a folder.
                    if isinstance(error, BlockingIOError):
                        raise
            except BlockingIOError:
                raise UserError(f"A learner is running in {self.path}. {advice}") from None
            except OSError as error:
                raise UserError(f"Cannot write in {self.path}: {error.strerror}. Set another run_dir.") from None
            yield

    def is_claimed(self) -> bool:
        """Returns whether a learner holds the folder's lock."""
        return _is_locked(self._lock_file) or _is_locked(self.path)

    def keep_tokenizer(self, serialize: Callable[[], str | None]) -> None:
        """Saves the tokenizer once, so that the stored tokens can be decoded on a machine without the model."""
        if self.read_tokenizer():
            return
        if text := serialize():
            compressor = zstandard.ZstdCompressor(write_checksum=True)
            write_atomically(self.tokenizer, compressor.compress(text.encode()))

    def read_tokenizer(self) -> str | None:
        """Returns the text of the saved tokenizer.json, or None if it is missing or damaged."""
        try:
            # A stream does not trust the size in the frame's header, which may be the damaged part.
            stream = zstandard.ZstdDecompressor().decompressobj()
            text = stream.decompress(self.tokenizer.read_bytes()).decode()
        except (OSError, ValueError, zstandard.ZstdError):
            return None
        return text if stream.eof else None

    def place_aside(self, name: str) -> Path:
        """Returns an unused path in set-aside/, for something that the run has replaced but must not delete."""
        folder = self.path / "set-aside"
        folder.mkdir(exist_ok=True)
        path = folder / name
        number = 0
        while path.exists():
            number += 1
            path = folder / f"{name}.{number}"
        return path

    def write_config(self, config: Common) -> None:
        text = f"# format {FORMAT_VERSION}\n{_END_NOTICE}\n{tomli_w.dumps(config.resolved())}\n{_END_LINE}\n"
        write_atomically(self.config, text.encode())

    def has_whole_config(self) -> bool:
        """Returns whether config.toml is there, is TOML, and has not been cut short."""
        try:
            text = self.config.read_text("utf-8-sig")
            settings = tomllib.loads(text)
        except (OSError, ValueError):
            return False
        lines = text.splitlines()
        return bool(settings) and (_END_LINE in lines or _END_NOTICE not in lines)

    def read_config(self) -> Config | StageConfig:
        """Returns the config that the run last ran with."""
        with connect(self.ledger):  # Connecting refuses a run in a later format, whose config we might misread.
            if not self.has_whole_config():
                fault = "damaged" if self.config.exists() else "missing"
                raise UserError(f"{self.config} is {fault}. {RESUME_ADVICE}")
        try:
            config = load_any(str(self.config))
        except UserError as error:
            raise UserError(f"{self.config}: {error}") from None
        if not isinstance(config, Config | StageConfig):
            raise UserError(f"{self.config} is not this run's own. Run its command again.")
        return config


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    try:
        with _opened(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock_exclusively(descriptor: int) -> None:
    """Takes the lock or raises `BlockingIOError`. It retries, because `is_claimed` also holds the lock for a moment."""
    for attempt in range(1, _LOCK_ATTEMPTS + 1):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if attempt == _LOCK_ATTEMPTS:
                raise
            time.sleep(_LOCK_RETRY_SECONDS)
