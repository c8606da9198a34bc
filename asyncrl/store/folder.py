"""Where things are in a run folder, and who may write there."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Self

import tomli_w
import zstandard

from asyncrl.config import Config
from asyncrl.config.loading import load_any
from asyncrl.config.schema import Common
from asyncrl.config.stages import StageConfig
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.store.schema import FORMAT_VERSION, connect


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = path = Path(path)
        self.ledger = path / "ledger.sqlite"
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.changes = path / "changes.jsonl"
        self.adapter = path / "adapter"
        self.best = path / "best"
        self.start = path / "start"
        self.checkpoints = path / "checkpoints"
        self.evaluating = path / "evaluating"
        self.logs = path / "logs"
        self.status = path / "status.json"
        self.tokenizer = path / "tokenizer.json.zst"
        self._lock = path / "learner.lock"

    @classmethod
    def existing(cls, path: Path) -> Self:
        folder = cls(path.absolute())
        if not (folder.ledger.exists() and folder.config.exists()):
            raise UserError(f"There is no run in {path}. Name a run's run_dir. A new one is there once it has loaded.")
        return folder

    def learner_key(self, config: Config) -> Path:
        return Path(config.learner.key or self.path / "learner.key")

    def worker_key(self, config: Config) -> Path:
        return self.learner_key(config).with_name("worker.key")

    def require_usable(self) -> None:
        """A run overwrites files under plain names, so it takes no folder that holds something else."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir {self.path} is a file. Name a folder.")
        files = self.config, self.metrics, self.changes, self.status
        for entry in (*files, self.adapter, self.best, self.start, self.checkpoints, self.evaluating):
            if entry.exists() and not self.ledger.exists():
                raise UserError(f"run_dir {self.path} holds {entry.name} but no run's ledger. Name a new folder.")

    @contextmanager
    def claim(self, advice: str = "Stop it, or set another run_dir.") -> Iterator[None]:
        """Held by one learner at a time. The system lets go of it however the process ends."""
        self.require_usable()
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                _lock(stack.enter_context(self._lock.open("w")))
            except BlockingIOError:
                raise UserError(f"Another learner is running in {self.path}. {advice}") from None
            except OSError as error:
                raise UserError(f"Cannot write in {self.path}: {error.strerror}. Set another run_dir.") from None
            yield

    def is_claimed(self) -> bool:
        try:
            with self._lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def keep_tokenizer(self, describe: Callable[[], str | None]) -> None:
        """So that the stored tokens can be read where the model is not."""
        if not self.tokenizer.exists() and (text := describe()):
            write_atomically(self.tokenizer, zstandard.compress(text.encode()))

    def place_aside(self, name: str) -> Path:
        """A new path for something that the run has left behind."""
        (folder := self.path / "set-aside").mkdir(exist_ok=True)
        paths = (folder / (f"{name}.{number}" if number else name) for number in count())
        return next(path for path in paths if not path.exists())

    def write_config(self, config: Common) -> None:
        write_atomically(self.config, f"# format {FORMAT_VERSION}\n{tomli_w.dumps(config.resolved())}".encode())

    def read_config(self) -> Config | StageConfig:
        with connect(self.ledger):  # which refuses a later format
            if not isinstance(config := load_any(str(self.config)), Config | StageConfig):
                raise UserError(f"{self.config} is not this run's own. Run its command again.")
            return config


def _lock(file: IO[str]) -> None:
    """`is_claimed` holds it too, for a moment."""
    for is_last in (False, False, True):
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if is_last:
                raise
            time.sleep(0.05)
