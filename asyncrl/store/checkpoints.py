"""Stores the trainer's state at a step as one file, whose name holds the step and the checksum of its content."""

import hashlib
import logging
import re
from pathlib import Path

from asyncrl.config.services import Keep
from asyncrl.runtime.files import write_atomically

log = logging.getLogger(__name__)


class StepFiles:
    """A folder with at most one checksummed file for each step."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return sorted(self._files())

    def write(self, step: int, data: bytes) -> None:
        self._folder.mkdir(exist_ok=True)
        self.remove(step)
        for partial in self._folder.glob(".*.partial"):  # A process that is killed while it writes leaves these.
            partial.unlink()
        write_atomically(self._folder / f"step-{step:08d}-{_checksum(data)}.safetensors", data)

    def read(self, step: int) -> bytes | None:
        """Returns the step's file, or None if it is missing or damaged."""
        if file := self._files().get(step):
            data = file.read_bytes()
            if file.stem.endswith(_checksum(data)):
                return data
            log.warning("%s is damaged, and is passed over.", file)
        return None

    def remove(self, step: int) -> None:
        if file := self._files().get(step):
            file.unlink(missing_ok=True)

    def _files(self) -> dict[int, Path]:
        files = {}
        for file in self._folder.glob("step-*"):
            if match := re.fullmatch(r"step-(\d+)-\w+\.safetensors", file.name):
                files[int(match[1])] = file
        return files


class Checkpoints(StepFiles):
    """A run's checkpoints, of which it keeps those that the `[keep]` table asks for."""

    def save(self, step: int, state: bytes, keep: Keep) -> None:
        """Writes a checkpoint, and removes the older ones that are not to be kept."""
        self.write(step, state)
        if keep.checkpoints == "all":
            return
        steps = [saved for saved in self.steps() if saved <= step]
        for old in steps[: -keep.checkpoints]:
            if not keep.for_good(old):
                self.remove(old)

    def fallback(self, keep: Keep) -> int:
        """Returns the earliest step that a resume may fall back to. The steps after it must stay replayable."""
        steps = self.steps()
        if keep.checkpoints == "all" or len(steps) < keep.checkpoints:
            return 0
        return steps[-keep.checkpoints]

    def last_written(self) -> tuple[int, float] | None:
        """Returns the step and the modification time of the newest checkpoint, if there is one."""
        files = self._files()
        if not files:
            return None
        step = max(files)
        return step, files[step].stat().st_mtime

    def newest(self) -> tuple[int, bytes] | None:
        """Returns the step and the state of the newest checkpoint that is undamaged, if there is one."""
        for step in reversed(self.steps()):
            if state := self.read(step):
                return step, state
        return None


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
