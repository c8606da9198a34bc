"""Finds a model's safetensors files and reads their headers. It refuses a download that is not whole."""

import json
from pathlib import Path
from typing import NamedTuple

from asyncrl.models.hub import STANDARD_METADATA_FILES
from asyncrl.runtime.errors import UserError

UNSHARDED_WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_UNFINISHED_DOWNLOADS = ("*.incomplete", ".cache/huggingface/download/*.incomplete")


class StoredTensor(NamedTuple):
    """Where a tensor lies, and what its file's header says of it."""

    file: Path
    dtype: str
    """The name that safetensors gives it, such as "BF16"."""
    shape: tuple[int, ...]
    start: int
    end: int


def shard_names(folder: Path) -> list[str]:
    """Returns the files that the shard index names, and none if the model has no index."""
    return sorted(set(_shard_of_tensor(folder).values()))


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that together hold all the weights, or none if the folder has no whole set."""
    shards = [folder / name for name in shard_names(folder)]
    if shards and all(shard.exists() for shard in shards):
        return shards
    unsharded = folder / UNSHARDED_WEIGHTS
    return [unsharded] if unsharded.exists() else []


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns every tensor of the model by its name in the files. It refuses a file that is missing or damaged."""
    files = weight_files(folder)
    if not files:
        missing = [name for name in shard_names(folder) if not (folder / name).exists()]
        if not missing and any(folder.glob("model-*.safetensors")):
            missing = [SHARD_INDEX]
        advice = f" ({missing[0]} is missing). Download or copy it again." if missing else ". No other format is read."
        raise UserError(f"The model {folder} lacks its model.safetensors files{advice}")
    tensors = {}
    for file in files:
        tensors.update(_read_header(file))
    return tensors


def require_finished_download(folder: Path) -> None:
    """Refuses a folder in which a download has stopped, or in which Git left a pointer in place of a small file.

    Without its chat template or its generation config a model still loads, but is prompted or stopped differently.
    """
    for pattern in _UNFINISHED_DOWNLOADS:
        for file in folder.glob(pattern):
            raise UserError(f"A download into {folder} has not finished. Run it again, or else delete {file}.")
    for name in STANDARD_METADATA_FILES:
        file = folder / name
        if file.is_symlink() and not file.exists():
            raise UserError(f"{file} is a link to a file that is missing. Download it again, or copy with `cp -L`.")
        if file.exists() and not (name.endswith(".model") and (folder / "tokenizer.json").exists()):  # It is not read.
            _refuse_lfs_pointer(file)


def _refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{file} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")


def _shard_of_tensor(folder: Path) -> dict[str, str]:
    index = folder / SHARD_INDEX
    if not index.exists():
        return {}
    _refuse_lfs_pointer(index)
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index} is damaged. Download or copy it again.") from None


def _read_header(file: Path) -> dict[str, StoredTensor]:
    _refuse_lfs_pointer(file)
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        data_start = 8 + header_size
        header_bytes = stream.read(header_size) if data_start <= file_size else b""
    tensors = {}
    try:
        for name, entry in json.loads(header_bytes).items():
            if name != "__metadata__":
                start, end = (data_start + offset for offset in entry["data_offsets"])
                tensors[name] = StoredTensor(file, entry["dtype"], tuple(entry["shape"]), start, end)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged: its header cannot be read. Download or copy it again.") from None
    expected_size = max((tensor.end for tensor in tensors.values()), default=data_start)
    if file_size != expected_size:
        raise UserError(
            f"{file} is damaged: it has {file_size:,} bytes, and should have {expected_size:,}. "
            "Download or copy it again."
        )
    return tensors
