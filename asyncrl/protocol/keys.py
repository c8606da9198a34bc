"""CURVE key files. The learner's lists the workers that it admits, and a worker's names the learner that it trusts."""

import logging
import re
import shlex
import struct
import time
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import zmq
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from zmq.utils import z85

from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.key_files import note_key_file

log = logging.getLogger(__name__)

_AWAIT_SECONDS = 30


def _require_decodable(key: str) -> str:
    try:
        z85.decode(key.encode())
    except struct.error:
        raise ValueError("five of its characters stand for more than four bytes") from None
    return key


Z85 = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$"), AfterValidator(_require_decodable)]
"""A key in ZeroMQ's text encoding."""


class _KeyFile(BaseModel, frozen=True):
    """A JSON file with a secret key, which only its owner may read."""

    advice: ClassVar[str]  # What to tell a user whose file cannot be read.
    format: Literal[1] = 1
    secret: Z85 = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        note_key_file(path)
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            fault = f"Cannot read the key {path}: {error.strerror}."
        except ValidationError:  # Its text would quote the secret, so it is neither shown nor chained.
            fault = f"{path} is not the right kind of key, or is damaged."
        raise UserError(f"{fault} {cls.advice}")

    def write(self, path: Path) -> None:
        text = self.model_dump_json(indent=2) + "\n"
        write_atomically(path, text.encode(), mode=0o600)


class WorkerKey(_KeyFile, frozen=True):
    """A worker's secret key, and the public key of its learner."""

    advice = (
        "A worker needs worker.key from the run folder, or a key of its own. Restore it from a copy, or make one under "
        "a new name with: asyncrl keygen RUN --worker NAME"
    )
    learner: Z85

    @classmethod
    def await_file(cls, path: Path) -> Self:
        """Reads the key, after waiting a while for a learner that was started at the same moment to write it."""
        deadline = time.monotonic() + _AWAIT_SECONDS
        if not path.exists():
            log.warning("There is no key %s. Waiting %d s for a learner to write it.", path, _AWAIT_SECONDS)
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        return cls.read(path)


class LearnerKey(_KeyFile, frozen=True):
    """The learner's secret key, and the public keys that it admits, by name."""

    advice = (
        "A learner needs the learner.key that `asyncrl keygen` writes. Restore it, or delete it and its workers' keys, "
        "and make new ones with that command."
    )
    workers: dict[str, Z85]
    operators: list[str] = []  # The names of those keys that may also steer the run.

    @property
    def public(self) -> str:
        return zmq.curve_public(self.secret.encode()).decode()


def issue_key(folder: Path, name: str = "worker", is_operator: bool = False) -> Path:
    """Writes NAME.key and returns its path. It admits the key in the folder's learner.key, which it makes if needed."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) or name.lower() == "learner":
        raise UserError(f'Cannot name a worker\'s key "{name}". Use letters, digits, _ and -, and not "learner".')
    learner_file = folder / "learner.key"
    worker_file = folder / f"{name}.key"
    if learner_file.exists():
        learner = LearnerKey.read(learner_file)
    else:
        _, learner_secret = _new_key_pair()
        learner = LearnerKey(secret=learner_secret, workers={})
    if name in learner.workers:
        raise UserError(f'There is already a key "{name}". Choose another name, or first revoke it with --revoke.')
    if worker_file.exists() and WorkerKey.read(worker_file).learner != learner.public:
        raise UserError(f"{worker_file} is a key to another learner. Move it away, or name another folder.")
    public, secret = _new_key_pair()
    operators = [other for other in learner.operators if other != name] + ([name] if is_operator else [])
    with_new_key = LearnerKey(secret=learner.secret, workers=learner.workers | {name: public}, operators=operators)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        learner.write(learner_file)  # This comes first, so that a crash leaves no worker's key without its learner's.
        WorkerKey(secret=secret, learner=learner.public).write(worker_file)
        with_new_key.write(learner_file)
    except OSError as error:
        raise UserError(f"Cannot write keys in {folder}: {error.strerror}. Name another folder.") from None
    return worker_file


def require_matching_keys(learner_file: Path, worker_file: Path) -> None:
    """Refuses a worker's key with which no worker could join this learner, and says how to replace it."""
    learner = LearnerKey.read(learner_file)
    name = worker_file.stem
    try:
        worker = WorkerKey.read(worker_file)
    except UserError:
        fault = "is damaged" if worker_file.exists() else "is missing"
    else:
        public = zmq.curve_public(worker.secret.encode()).decode()
        if worker.learner == learner.public and public in learner.workers.values():
            return
        fault = f"does not match {learner_file}, so it is revoked or one of them is damaged"
    revoke = f" --revoke {name}" if name in learner.workers else ""
    command = f"asyncrl keygen {shlex.quote(str(learner_file.parent))}{revoke} --worker {name}"
    raise UserError(f"{worker_file} {fault}. Restore it, or delete it and make a new one with: {command}")


def revoke_key(folder: Path, name: str) -> None:
    """Removes a worker's key from the folder's learner.key."""
    learner_file = folder / "learner.key"
    learner = LearnerKey.read(learner_file)
    if name not in learner.workers:
        hint = suggestion(name, learner.workers) if learner.workers else ""
        raise UserError(f'{learner_file} admits no key "{name}". {hint}')
    workers = {other: public for other, public in learner.workers.items() if other != name}
    operators = [other for other in learner.operators if other != name]
    try:
        LearnerKey(secret=learner.secret, workers=workers, operators=operators).write(learner_file)
    except OSError as error:
        raise UserError(f"Cannot write {learner_file}: {error.strerror}. The key is not revoked.") from None


class Authenticator:
    """Decides which public keys are admitted. It rereads the learner's key file, which may change during a run."""

    def __init__(self, file: Path) -> None:
        self.key = LearnerKey.read(file)
        self._file = file
        self._was_readable = True
        self._take_up(self.key)

    def admits(self, public: str) -> bool:
        return public in self._admitted

    def is_operator(self, public: str) -> bool:
        return public in self._operators

    def refresh(self) -> None:
        """Rereads the file. While it cannot be read, the same keys stay admitted."""
        try:
            key = LearnerKey.read(self._file)
        except UserError as error:
            if self._was_readable:
                log.warning("%s Until then the same workers are admitted.", error)
            self._was_readable = False
        else:
            self._take_up(key)
            self._was_readable = True

    def callback(self, domain: str, public: bytes) -> bool:
        """Returns whether a handshake may succeed. ZeroMQ calls this method by its name."""
        self.refresh()
        return self.admits(public.decode())

    def _take_up(self, key: LearnerKey) -> None:
        self._admitted = set(key.workers.values())
        self._operators = {public for name, public in key.workers.items() if name in key.operators}


def _new_key_pair() -> tuple[str, str]:
    """Returns a public key and its secret key."""
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()
