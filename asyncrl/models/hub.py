"""Downloads from the Hugging Face hub. What is in its cache is used without asking the network."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError

from asyncrl.errors import UserError, first_line


def model_folder(name: str, revision: str | None, patterns: Sequence[str], is_whole: Callable[[Path], bool]) -> Path:
    """The folder is named for its commit."""
    download = partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
    )
    with _explained(f'Model "{name}"', "is not a folder and could not be downloaded"):
        with suppress(LocalEntryNotFoundError):
            if is_whole(cached := Path(download(local_files_only=True))):
                return cached
        return Path(download())


def data_file(address: str) -> Path:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not match:
        raise UserError(f"cannot read {address}. Write it as hf://datasets/OWNER/NAME/FILE.")
    download = partial(huggingface_hub.hf_hub_download, match[1], match[3], revision=match[2], repo_type="dataset")
    with _explained(address, "could not be downloaded"):
        with suppress(LocalEntryNotFoundError):
            return Path(download(local_files_only=True))
        return Path(download())


@contextmanager
def _explained(subject: str, failure: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise UserError(f"{subject} is gated. Accept its licence on the hub and set HF_TOKEN.") from None
    except RevisionNotFoundError:
        raise UserError(f"{subject} has no such revision. Name one of its branches, tags or commits.") from None
    except Exception as error:  # a bad name, a refusal, or any of the HTTP client's errors
        raise UserError(
            f"{subject} {failure} ({first_line(error)}). Check its name and the network; a private one needs HF_TOKEN."
        ) from None
