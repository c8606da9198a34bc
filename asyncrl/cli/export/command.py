"""Writes a run's weights as a folder that can be loaded without asyncrl."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
import transformers

from asyncrl.cli.export.card import model_card
from asyncrl.config import Config
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import without_reward_head
from asyncrl.store.choosing import StoredAdapter, of_run
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import Attribute, attributes_of, write_peft_folder

_DTYPES = ("float32", "bfloat16", "float16")


def export(run: Path, target: Path, which: str, merge: bool, dtype: str) -> str:
    """Writes the adapter that `which` names to `target`, and returns a message for the user.

    The folder appears whole, or not at all.
    """
    if dtype not in _DTYPES or (dtype != "float32" and not merge):
        raise UserError(f"--dtype goes with --merge, and is one of {', '.join(_DTYPES)}.")
    if target.exists() and not _is_empty_folder(target):
        raise UserError(f"{target} is there already. Name a new folder.")
    folder = RunFolder.existing(run)
    config = folder.read_config()
    stored = of_run(folder, which)
    files = ModelFiles.from_config(config)
    with Ledger.open(folder.ledger) as ledger:
        evaluations = ledger.evaluations()
        if merge and files.fingerprint != ledger.known("model")["fingerprint"]:
            raise UserError(f'"{config.model}" is no longer the model that this run trained. Restore it.')
    if merge:
        _require_fit(stored, files)

    parent = target.absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}", suffix=".partial", dir=parent) as scratch:
            staged = _write_weights(Path(scratch), stored, files, merge, dtype)
            files.tokenizer.save_pretrained(staged)
            _copy_processor(files, staged)
            readme = staged / "README.md"
            readme.write_text(model_card(config, files, stored, evaluations, merge), "utf-8")
            for weights in staged.glob("*.safetensors"):  # The library makes these readable only by their owner.
                shutil.copymode(readme, weights)
            staged.rename(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None

    contents = "a merged model" if merge else "a PEFT adapter"
    message = f"Wrote {target}: {contents}, from step {stored.step}."
    if stored.step == 0:
        message += " No training is in it."
    if dtype != "float32":
        source = run if isinstance(config, Config) else "CONFIG"
        command = f"asyncrl eval {source} model={target} --adapter base"
        message += f" Rounding to {dtype} loses part of a small update. Measure what is left with: {command}"
    return message


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _require_fit(stored: StoredAdapter, files: ModelFiles) -> None:
    """Raises unless the adapter has exactly the tensors that its settings imply. peft would merge it regardless."""
    adapter = without_reward_head(stored).adapter
    AdapterSpec(files, stored.lora()).tensors(adapter)


def _write_weights(scratch: Path, stored: StoredAdapter, files: ModelFiles, merge: bool, dtype: str) -> Path:
    """Writes the adapter or the merged model to a folder in `scratch`, and returns that folder."""
    adapter_folder = scratch / "adapter"
    write_peft_folder(adapter_folder, stored.adapter, json.dumps(stored.peft_config, indent=2))
    if not merge:
        return adapter_folder
    model_folder = scratch / "model"
    _merge(files, adapter_folder, model_folder, dtype, attributes_of(stored.peft_config))
    return model_folder


def _copy_processor(files: ModelFiles, target: Path) -> None:
    """Copies a vision model's processor files, with the run's `image_args` among the image processor's settings."""
    if not files.images.is_supported:
        return
    for name in PROCESSOR_FILES:
        source = files.folder / name
        if not source.exists():
            continue
        settings = json.loads(source.read_bytes())
        if name == "preprocessor_config.json":
            settings.update(files.images.arguments)
        elif "image_processor" in settings:
            settings["image_processor"].update(files.images.arguments)
        (target / name).write_text(json.dumps(settings, indent=2))


def _merge(files: ModelFiles, adapter: Path, target: Path, dtype: str, attributes: Sequence[Attribute]) -> None:
    """Adds the adapter to the base model in float32, so that the sum is rounded only once, and saves the result."""
    model_class = files.loader
    head_settings = {}
    if attributes:
        model_class = transformers.AutoModelForSequenceClassification
        head_settings = {
            "id2label": {number: attribute.name for number, attribute in enumerate(attributes)},
            "problem_type": "regression",
        }
    base = model_class.from_pretrained(
        files.weights_folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, **head_settings
    )
    adapted = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    merged = adapted.merge_and_unload(safe_merge=True)

    # transformers refuses to save some generation configs that the hub holds, so the base model's file is copied.
    merged.generation_config = transformers.GenerationConfig()
    merged.to(getattr(torch, dtype)).save_pretrained(target)
    generation_config = files.weights_folder / "generation_config.json"
    (target / generation_config.name).unlink(missing_ok=True)
    if generation_config.exists() and not attributes:
        shutil.copyfile(generation_config, target / generation_config.name)
