"""Downloads models and data files from the Hugging Face hub, or from a mirror of it.

Each file is fetched on its own with `hf_hub_download`, the call on which `from_pretrained` rests. Two shorter ways are
unsafe. `snapshot_download`, which transformers also uses for several shards, needs a commit's tree, which a mirror may
not serve, and then returns whatever the cache holds. transformers' `cached_file` reports an optional file as absent
when the network fails, and a chat template or an end token that goes missing changes what is trained.

A file that is in the cache is used without asking the network.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from asyncrl.runtime.errors import UserError, first_line
from asyncrl.runtime.files import write_atomically

log = logging.getLogger(__name__)

# A model's metadata is its config, tokenizer, chat template and processor: the top-level files with these suffixes.
_METADATA_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".codes")
# These are the ones that transformers reads. They are asked for by name where the hub does not list a model's files.
STANDARD_METADATA_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "emoji.json",
    "entity_vocab.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
)
_PARALLEL_DOWNLOADS = 8
_DATA_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<files>.+)")


def download_metadata(model: str, revision: str | None) -> Path:
    """Downloads all of a model but its weights, and returns its folder in the cache, which is named for its commit."""
    with _as_user_error(f'Model "{model}"', "is not a folder and could not be downloaded"):
        folder = _find_snapshot(model, revision)
        had_tokenizer = _has_tokenizer(folder)
        expected = _read_manifest(folder)
        if expected is not None:
            _complete_metadata(model, folder, expected)
        elif had_tokenizer:
            _adopt_snapshot(model, folder)
        else:
            expected = _list_metadata(model, folder.name, ignored_errors=Exception)
            _write_manifest(folder, expected)  # Written first, so that an interrupted download never passes as whole.
            _complete_metadata(model, folder, expected)
        return folder


def download_weights(model: str, folder: Path, filenames: Sequence[str]) -> None:
    """Adds weight files to the folder that `download_metadata` returned. Those that the hub lacks are skipped."""
    with _as_user_error(f'Model "{model}"', "has weights that could not be downloaded"):
        _download_missing(model, folder, filenames)


def data_files(address: str) -> list[Path]:
    """Downloads the file, or the files of the pattern, that an hf://datasets/ address names."""
    match = _DATA_ADDRESS.fullmatch(address)
    if not match:
        raise UserError(
            f"cannot read {address}. Write it as hf://datasets/OWNER/NAME/FILES, where FILES is a file or a pattern "
            "such as data/train-*."
        )
    with _as_user_error(address, "could not be downloaded"):
        if "*" in match["files"]:
            files = _download_data_pattern(match["repo"], match["revision"], match["files"])
        else:
            files = [_download_data_file(match["repo"], match["revision"], match["files"])]
    if not files:
        raise UserError(f"{address} matches no file. See the data set's files on the hub.")
    return files


def _find_snapshot(model: str, revision: str | None) -> Path:
    """Returns the revision's folder in the cache, with config.json in it. A cached commit goes before a newer one."""
    download_config = partial(huggingface_hub.hf_hub_download, model, "config.json", revision=revision)
    with suppress(LocalEntryNotFoundError):
        cached = Path(download_config(local_files_only=True)).parent
        if _has_tokenizer(cached) or _is_complete(cached):
            return cached
    return Path(download_config()).parent


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def _is_complete(folder: Path) -> bool:
    expected = _read_manifest(folder)
    return expected is not None and all((folder / name).exists() for name in expected)


def _adopt_snapshot(model: str, folder: Path) -> None:
    """Completes a folder that another program downloaded. Without the hub it is used as it is, as transformers does."""
    try:
        expected = _list_metadata(model, folder.name, ignored_errors=HfHubHTTPError)
        present = _download_missing(model, folder, expected)
    except Exception as error:  # any of the HTTP client's errors, or a read-only cache
        if not huggingface_hub.is_offline_mode():
            log.warning('Model "%s" is used as the cache has it, which may lack files: %s', model, _reason(error))
    else:
        _write_manifest(folder, present)


def _complete_metadata(model: str, folder: Path, expected: Sequence[str]) -> None:
    present = _download_missing(model, folder, expected)
    if len(present) < len(expected):
        _write_manifest(folder, present)


def _list_metadata(model: str, commit: str, ignored_errors: type[Exception]) -> list[str]:
    """Returns the names of a model's metadata files, or the standard names if the hub gives no list."""
    listed: list[str] = []
    with suppress(ignored_errors):
        info = huggingface_hub.model_info(model, revision=commit, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        listed = [file.rfilename for file in info.siblings or ()]
    metadata = [name for name in listed if "/" not in name and name.endswith(_METADATA_SUFFIXES)]
    return metadata or list(STANDARD_METADATA_FILES)


def _manifest_path(folder: Path) -> Path:
    """Returns the path of the list of metadata files that a snapshot must hold.

    The hub's client remembers that a file is absent only if the 404 says so in its headers, and a mirror's may not.
    The manifest lies in the model's own part of the cache, so it is copied and deleted with the model.
    """
    return folder.parent.parent / ".asyncrl" / f"{folder.name}.json"


def _read_manifest(folder: Path) -> list[str] | None:
    try:
        return list(json.loads(_manifest_path(folder).read_bytes()))
    except (OSError, ValueError):
        return None


def _write_manifest(folder: Path, filenames: Sequence[str]) -> None:
    path = _manifest_path(folder)
    with suppress(OSError):  # The cache may be read-only, or another process may be writing the same list.
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, json.dumps(filenames).encode())


def _download_missing(model: str, folder: Path, filenames: Sequence[str]) -> list[str]:
    """Downloads the files that the snapshot lacks, and returns the names of those that it then holds."""
    missing = [name for name in filenames if not (folder / name).exists()]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(partial(_download_if_present, model, folder.name), missing))
    return [name for name in filenames if (folder / name).exists()]


def _download_if_present(model: str, commit: str, filename: str) -> None:
    try:
        huggingface_hub.hf_hub_download(model, filename, revision=commit)
    except RemoteEntryNotFoundError:
        return
    except LocalEntryNotFoundError as error:
        if not _is_absent_from_mirror(error.__cause__):
            raise


def _is_absent_from_mirror(error: BaseException | None) -> bool:
    """Returns whether the error is a mirror's bare 403 or 404. The hub itself explains each refusal in a header."""
    if not isinstance(error, HfHubHTTPError):
        return False
    return error.response.status_code in (403, 404) and "X-Error-Message" not in error.response.headers


def _download_data_file(repo: str, revision: str | None, filename: str) -> Path:
    download = partial(huggingface_hub.hf_hub_download, repo, filename, revision=revision, repo_type="dataset")
    with suppress(LocalEntryNotFoundError):
        return Path(download(local_files_only=True))
    return Path(download())


def _download_data_pattern(repo: str, revision: str | None, pattern: str) -> list[Path]:
    """Downloads the files that match. The hub is always asked, because the cache cannot tell that it has them all."""
    try:
        listed = huggingface_hub.list_repo_files(repo, revision=revision, repo_type="dataset")
    except (GatedRepoError, RevisionNotFoundError):
        raise
    except Exception as error:  # any of the HTTP client's errors
        cached = _cached_data_files(repo, revision, pattern)
        if not cached:
            raise
        log.warning(
            "Only the %d cached files of %s are used, and it may have more: %s", len(cached), repo, _reason(error)
        )
        return cached
    names = [name for name in listed if fnmatchcase(name, pattern)]
    if not names:
        return []
    download = partial(huggingface_hub.hf_hub_download, repo, repo_type="dataset")
    first = Path(download(names[0], revision=revision))
    folder = first.parents[names[0].count("/")]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(partial(download, revision=folder.name), names[1:]))  # The rest come from the same commit.
    return _matching_files(folder, pattern)


def _cached_data_files(repo: str, revision: str | None, pattern: str) -> list[Path]:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, repo_type="dataset", allow_patterns=pattern, local_files_only=True
        )
    except LocalEntryNotFoundError:
        return []
    return _matching_files(Path(folder), pattern)


def _matching_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if file.is_file())


def _reason(error: BaseException) -> str:
    """Returns what went wrong. The hub's client wraps most failed requests in one general error."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return first_line(error.__cause__)
    return first_line(error)


@contextmanager
def _as_user_error(subject: str, failure: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise UserError(f"{subject} is gated. Accept its licence on the hub and set HF_TOKEN.") from None
    except RevisionNotFoundError:
        raise UserError(f"{subject} has no such revision. Name one of its branches, tags or commits.") from None
    except Exception as error:  # a bad name, a refusal, or any of the HTTP client's errors
        raise UserError(
            f"{subject} {failure} ({_reason(error)}). Check its name and the network; a private one needs HF_TOKEN."
        ) from None
