"""CURVE keys. The learner's file names the workers that it admits; a worker's names the learner that it trusts."""

from pathlib import Path
from typing import Annotated, Literal, Self

import zmq
from pydantic import BaseModel, Field, ValidationError

from asyncrl.errors import UserError
from asyncrl.files import write_atomically

Z85 = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class _KeyFile(BaseModel, frozen=True):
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
        raise UserError(f"{fault} A worker needs worker.key, which the learner writes in its run folder.")

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n", mode=0o600)


class WorkerKey(_KeyFile, frozen=True):
    learner: Z85


class LearnerKey(_KeyFile, frozen=True):
    workers: list[Z85]


def generate_keys() -> tuple[LearnerKey, WorkerKey]:
    learner_public, learner_secret = (key.decode() for key in zmq.curve_keypair())
    worker_public, worker_secret = (key.decode() for key in zmq.curve_keypair())
    return LearnerKey(secret=learner_secret, workers=[worker_public]), WorkerKey(
        secret=worker_secret, learner=learner_public
    )


def run_key(folder: Path) -> LearnerKey:
    """The key in a run folder. The pair is made if either half is missing."""
    learner_file, worker_file = folder / "learner.key", folder / "worker.key"
    if not (learner_file.exists() and worker_file.exists()):
        learner_file.unlink(missing_ok=True)
        learner, worker = generate_keys()
        worker.write(worker_file)
        learner.write(learner_file)
    return LearnerKey.read(learner_file)
