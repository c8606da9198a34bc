"""CURVE keys. The learner's file names the workers that it admits; a worker's names the learner that it trusts."""

import logging
import re
import time
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import zmq
from pydantic import BaseModel, Field, ValidationError

from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.files import write_atomically

log = logging.getLogger(__name__)

_AWAIT_SECONDS = 30

Z85 = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class _KeyFile(BaseModel, frozen=True):
    advice: ClassVar[str]
    format: Literal[1] = 1
    secret: Z85 = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            fault = f"Cannot read the key {path}: {error.strerror}."
        except ValidationError:  # whose text would quote the secret
            fault = f"{path} is not the right kind of key."
        raise UserError(f"{fault} {cls.advice}")

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n", mode=0o600)


class WorkerKey(_KeyFile, frozen=True):
    advice = "A worker needs worker.key from the run folder, or a key of its own from `asyncrl keygen`."
    learner: Z85

    @classmethod
    def await_file(cls, path: Path) -> Self:
        """A learner that was started at the same moment has yet to write it."""
        deadline = time.monotonic() + _AWAIT_SECONDS
        if not path.exists():
            log.warning("There is no key %s. Waiting %d s for a learner to write it.", path, _AWAIT_SECONDS)
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        return cls.read(path)


class LearnerKey(_KeyFile, frozen=True):
    advice = "A learner needs the learner.key that `asyncrl keygen` writes."
    workers: dict[str, Z85]

    @property
    def public(self) -> str:
        return zmq.curve_public(self.secret.encode()).decode()


def issue_key(folder: Path, name: str = "worker") -> Path:
    """Write NAME.key, and admit it in the folder's learner.key, which is made if there is none."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) or name.lower() == "learner":
        raise UserError(f'Cannot name a worker\'s key "{name}". Use letters, digits, _ and -, and not "learner".')
    learner_file, worker_file = folder / "learner.key", folder / f"{name}.key"
    learner = LearnerKey.read(learner_file) if learner_file.exists() else LearnerKey(secret=_pair()[1], workers={})
    if name in learner.workers:
        raise UserError(f'There is already a key "{name}". Choose another name, or first revoke it with --revoke.')
    if worker_file.exists() and WorkerKey.read(worker_file).learner != learner.public:
        raise UserError(f"{worker_file} is a key to another learner. Move it away, or name another folder.")
    public, secret = _pair()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        learner.write(learner_file)  # so that a crash from here on leaves no worker's key without its learner
        WorkerKey(secret=secret, learner=learner.public).write(worker_file)
        LearnerKey(secret=learner.secret, workers=learner.workers | {name: public}).write(learner_file)
    except OSError as error:
        raise UserError(f"Cannot write keys in {folder}: {error.strerror}. Name another folder.") from None
    return worker_file


def revoke_key(folder: Path, name: str) -> None:
    learner = LearnerKey.read(file := folder / "learner.key")
    if name not in learner.workers:
        raise UserError(
            f'{file} admits no key "{name}". {suggestion(name, learner.workers) if learner.workers else ""}'
        )
    workers = {each: public for each, public in learner.workers.items() if each != name}
    try:
        LearnerKey(secret=learner.secret, workers=workers).write(file)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. The key is not revoked.") from None


class Authenticator:
    """Who may come in, as a learner's key file says now."""

    def __init__(self, file: Path) -> None:
        self._file, self._is_readable = file, True
        self.key = LearnerKey.read(file)
        self._admitted = set(self.key.workers.values())

    def admits(self, public: str) -> bool:
        return public in self._admitted

    def refresh(self) -> None:
        """A file that cannot be read changes nothing."""
        try:
            self._admitted, self._is_readable = set(LearnerKey.read(self._file).workers.values()), True
        except UserError as error:
            if self._is_readable:
                log.warning("%s Until then the same workers are admitted.", error)
            self._is_readable = False

    def callback(self, domain: str, public: bytes) -> bool:
        """What ZeroMQ asks in a handshake."""
        self.refresh()
        return self.admits(public.decode())


def _pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()
