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


def data_files(address: str) -> list[Path]:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
    if not match:
        raise UserError(
            f"cannot read {address}. Write it as hf://datasets/OWNER/NAME/FILES, where FILES is a file or a pattern "
            "such as data/train-*."
        )
    if "*" in match[3]:  # the hub is asked, because the cache cannot tell whether it has them all
        with _explained(address, "could not be downloaded"):
            folder = huggingface_hub.snapshot_download(
                match[1], revision=match[2], repo_type="dataset", allow_patterns=match[3]
            )
        if files := sorted(file for file in Path(folder).glob(match[3]) if file.is_file()):
            return files
        raise UserError(f"{address} matches no file. See the data set's files on the hub.")
    download = partial(huggingface_hub.hf_hub_download, match[1], match[3], revision=match[2], repo_type="dataset")
    with _explained(address, "could not be downloaded"):
        with suppress(LocalEntryNotFoundError):
            return [Path(download(local_files_only=True))]
        return [Path(download())]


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
