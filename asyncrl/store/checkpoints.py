"""The trainer's state at a step, as one file whose name holds the step and the checksum of its content."""

import hashlib
import logging
import re
from pathlib import Path

from asyncrl.config.services import Keep
from asyncrl.runtime.files import write_atomically

log = logging.getLogger(__name__)


class StepFiles:
    """Files of that kind in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return sorted(self._files())

    def write(self, step: int, data: bytes) -> None:
        self._folder.mkdir(exist_ok=True)
        self.remove(step)
        for partial in self._folder.glob(".*.partial"):  # left by a process that was killed while writing
            partial.unlink()
        write_atomically(self._folder / f"step-{step:08d}-{_checksum(data)}.safetensors", data)

    def read(self, step: int) -> bytes | None:
        """None if it is missing or damaged."""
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
        names = (re.fullmatch(r"step-(\d+)-\w+\.safetensors", file.name) for file in self._folder.glob("step-*"))
        return {int(name[1]): self._folder / name[0] for name in names if name}


class Checkpoints(StepFiles):
    def save(self, step: int, state: bytes, keep: Keep) -> None:
        self.write(step, state)
        if keep.checkpoints != "all":
            for old in [earlier for earlier in self.steps() if earlier <= step][: -keep.checkpoints]:
                if not keep.for_good(old):
                    self.remove(old)

    def fallback(self, keep: Keep) -> int:
        """The earliest step from which a resume must be able to do the later ones again."""
        steps = self.steps()
        return 0 if keep.checkpoints == "all" or len(steps) < keep.checkpoints else steps[-keep.checkpoints]

    def last_written(self) -> tuple[int, float] | None:
        """The newest one's step and time."""
        return next(((step, file.stat().st_mtime) for step, file in sorted(self._files().items(), reverse=True)), None)

    def newest(self) -> tuple[int, bytes] | None:
        return next(((step, state) for step in reversed(self.steps()) if (state := self.read(step))), None)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
