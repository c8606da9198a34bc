"""Writes a run's weights, or those of a PEFT folder, as a folder that can be loaded without asyncrl."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from asyncrl.cli.export.card import adapter_card, model_card
from asyncrl.cli.export.chat_template import write_chat_template
from asyncrl.cli.export.merge import write_merged
from asyncrl.config import Config
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles
from asyncrl.models.hub import STANDARD_METADATA_FILES
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.models.weight_files import SHARD_INDEX
from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import base_model_of, is_peft_folder, of_run
from asyncrl.session.start import load_matching_adapter
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import attributes_of, write_peft_folder

_GENERATION_CONFIG = "generation_config.json"
_DTYPES = ("float32", "bfloat16", "float16")


class _Source(NamedTuple):
    """What is exported. `run` is None for a PEFT folder."""

    files: ModelFiles
    stored: StoredAdapter
    card: str
    run: RunFolder | None


def export(run: Path, target: Path, which: str, merge: bool, dtype: str) -> str:
    """Writes the adapter that `which` names to `target`, and returns a message for the user.

    The folder appears whole, or not at all.
    """
    if dtype not in _DTYPES or (dtype != "float32" and not merge):
        raise UserError(f"--dtype goes with --merge, and is one of {', '.join(_DTYPES)}.")
    if target.exists() and not _is_empty_folder(target):
        raise UserError(f"{target} is there already. Name a new folder.")
    source = _from_peft_folder(run, which, merge) if is_peft_folder(run) else _from_run(run, which, merge)
    files = source.files
    stored = source.stored

    parent = target.absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}", suffix=".partial", dir=parent) as scratch:
            staged = Path(scratch, "export")
            staged.mkdir()
            if merge:
                write_merged(staged, files, stored, dtype)
            else:
                write_peft_folder(staged, stored.adapter, json.dumps(stored.peft_config, indent=2))
            if merge and not attributes_of(stored.peft_config):
                _copy_files(files, staged, [_GENERATION_CONFIG])
            _copy_tokenizer(files, staged)
            _apply_image_args(files, staged)
            if source.run:
                write_chat_template(source.run, files, staged)
            readme = staged / "README.md"
            readme.write_text(source.card, "utf-8")
            for weights in staged.glob("*.safetensors"):  # The library makes these readable only by their owner.
                shutil.copymode(readme, weights)
            staged.rename(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None

    contents = "a merged model" if merge else "a PEFT adapter"
    origin = f"step {stored.step}" if source.run else run
    message = f"Wrote {target}: {contents}, from {origin}."
    if stored.step == 0:
        message += " No training is in it."
    if dtype != "float32":
        has_envs = source.run and isinstance(source.run.read_config(), Config)
        # asyncrl does not run in float16, and loading such weights in bfloat16 would round them again.
        override = " dtype=float32" if dtype == "float16" else ""
        command = f"asyncrl eval {run if has_envs else 'CONFIG'} model={target}{override} --adapter base"
        message += f" Rounding to {dtype} loses part of a small update. Measure what is left with: {command}"
    return message


def _from_run(run: Path, which: str, merge: bool) -> _Source:
    folder = RunFolder.existing(run)
    config = folder.read_config()
    stored = of_run(folder, which)
    files = ModelFiles.from_config(config)
    with Ledger.open(folder.ledger) as ledger:
        evaluations = ledger.evaluations()
        if merge and files.fingerprint != ledger.known("model")["fingerprint"]:
            raise UserError(f'"{config.model}" is no longer the model that this run trained. Restore it.')
    stored = stored.fitted_to(files)
    return _Source(files, stored, model_card(config, files, stored, evaluations, merge), folder)


def _from_peft_folder(path: Path, which: str, merge: bool) -> _Source:
    if which != "latest":
        raise UserError(f"{path} is a PEFT folder, which has only one adapter. Remove --adapter.")
    files = ModelFiles(*base_model_of(str(path)))
    stored = load_matching_adapter(str(path), files)
    return _Source(files, stored, adapter_card(files, stored, merge), None)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _copy_files(files: ModelFiles, target: Path, names: Iterable[str]) -> None:
    """Copies those of the named files that the base model has."""
    for name in names:
        if (files.folder / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(files.folder / name, target / name)


def _copy_tokenizer(files: ModelFiles, target: Path) -> None:
    """Copies the tokenizer's and the processor's files. An older transformers cannot read what this one would save."""
    names = {*STANDARD_METADATA_FILES, *files.tokenizer.vocab_files_names.values()}
    names -= {"config.json", _GENERATION_CONFIG, SHARD_INDEX}
    names |= {str(file.relative_to(files.folder)) for file in files.folder.glob("additional_chat_templates/*.jinja")}
    _copy_files(files, target, names)


def _apply_image_args(files: ModelFiles, target: Path) -> None:
    """Puts the run's `image_args` among the settings of the image processor that was copied."""
    for name in PROCESSOR_FILES:
        file = target / name
        if not (files.images.arguments and file.exists()):
            continue
        settings = json.loads(file.read_bytes())
        if name == "preprocessor_config.json":
            settings.update(files.images.arguments)
        elif "image_processor" in settings:
            settings["image_processor"].update(files.images.arguments)
        file.write_text(json.dumps(settings, indent=2))
