"""A run's weights as a folder that needs nothing of asyncrl."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
import transformers

from asyncrl.cli.export.card import card
from asyncrl.config import Config
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.store.choosing import of_run
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import Attribute, attributes_of, write_peft_folder

_DTYPES = ("float32", "bfloat16", "float16")


def export(run: Path, target: Path, which: str, merge: bool, dtype: str) -> str:
    """The folder appears whole, or not at all. Gives a sentence about it."""
    if dtype not in _DTYPES or (dtype != "float32" and not merge):
        raise UserError(f"--dtype goes with --merge, and is one of {', '.join(_DTYPES)}.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} is there already. Name a new folder.")
    folder = RunFolder.existing(run)
    config, chosen = folder.read_config(), of_run(folder, which)
    files = ModelFiles.of(config)
    with Ledger.open(folder.ledger) as ledger:
        evaluations = ledger.evaluations()
        if merge and files.fingerprint != ledger.known("model")["fingerprint"]:
            raise UserError(f'"{config.model}" is no longer the model that this run trained. Restore it.')
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{target.name}", target.absolute().parent) as scratch:
            write_peft_folder(
                made := Path(scratch, "adapter"), chosen.adapter, json.dumps(chosen.peft_config, indent=2)
            )
            if merge:
                _merge(files, made, made := Path(scratch, "model"), dtype, attributes_of(chosen.peft_config))
            files.tokenizer.save_pretrained(made)
            _copy_processor(files, made)
            (made / "README.md").write_text(card(config, files, chosen, evaluations, merge), "utf-8")
            for weights in made.glob("*.safetensors"):  # which its library makes private
                shutil.copymode(made / "README.md", weights)
            made.rename(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None
    notes = [f"Wrote {target}: {'a merged model' if merge else 'a PEFT adapter'}, from step {chosen.step}."]
    notes += ["No training is in it."] * (chosen.step == 0)
    if dtype != "float32":
        check = f"asyncrl eval {run if isinstance(config, Config) else 'CONFIG'} model={target} --adapter base"
        notes.append(f"Rounding to {dtype} loses part of a small update. Measure what is left with: {check}")
    return " ".join(notes)


def _copy_processor(files: ModelFiles, target: Path) -> None:
    """With the run's image_args, in whichever file has the image processor's settings."""
    for name in (name for name in PROCESSOR_FILES if files.images.sees and (files.folder / name).exists()):
        settings = json.loads((files.folder / name).read_bytes())
        own = settings if name == "preprocessor_config.json" else settings.get("image_processor", {})
        own.update(files.images.arguments)
        (target / name).write_text(json.dumps(settings, indent=2))


def _merge(files: ModelFiles, adapter: Path, target: Path, dtype: str, attributes: Sequence[Attribute]) -> None:
    """In float32, so that the sum is rounded only once."""
    loader, labels = files.loader, {}
    if attributes:
        loader = transformers.AutoModelForSequenceClassification
        labels = {
            "id2label": {number: each.name for number, each in enumerate(attributes)},
            "problem_type": "regression",
        }
    base = loader.from_pretrained(
        files.weights_folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, **labels
    )
    merged = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload(safe_merge=True)
    merged.generation_config = transformers.GenerationConfig()  # saving refuses some that the hub holds
    merged.to(getattr(torch, dtype)).save_pretrained(target)
    (target / "generation_config.json").unlink(missing_ok=True)
    if (generation := files.weights_folder / "generation_config.json").exists() and not attributes:
        shutil.copyfile(generation, target / generation.name)
