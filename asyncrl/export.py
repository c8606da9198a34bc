"""`asyncrl export`: a run's weights as a folder that needs nothing of asyncrl."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from asyncrl.config import Config
from asyncrl.errors import UserError
from asyncrl.models.files import ModelFiles
from asyncrl.store.choosing import Chosen, of_run
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import write_peft_folder

_DTYPES = ("float32", "bfloat16", "float16")


def export(run: Path, target: Path, which: str, merge: bool, dtype: str) -> str:
    """The folder appears whole, or not at all. Gives a sentence about it."""
    if dtype not in _DTYPES or (dtype != "float32" and not merge):
        raise UserError(f"--dtype goes with --merge, and is one of {', '.join(_DTYPES)}.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} is there already. Name a new folder.")
    folder = RunFolder.existing(run)
    config, chosen = folder.read_config(), of_run(folder, which)
    files = ModelFiles(config.model, config.revision)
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
                _merge(files, made, made := Path(scratch, "model"), dtype)
            files.tokenizer.save_pretrained(made)
            card = _card(config, files, chosen, evaluations, merge)
            (made / "README.md").write_text(card, "utf-8")
            for weights in made.glob("*.safetensors"):  # which its library makes private
                shutil.copymode(made / "README.md", weights)
            made.rename(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from None
    notes = [f"Wrote {target}: {'a merged model' if merge else 'a PEFT adapter'}, from step {chosen.step}."]
    notes += ["No training is in it."] * (chosen.step == 0)
    if dtype != "float32":
        check = f"asyncrl eval {run} model={target} --adapter base"
        notes.append(f"Rounding to {dtype} loses part of a small update. Measure what is left with: {check}")
    return " ".join(notes)


def _merge(files: ModelFiles, adapter: Path, target: Path, dtype: str) -> None:
    """In float32, so that the sum is rounded only once."""
    base = transformers.AutoModelForCausalLM.from_pretrained(
        files.weights_folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    merged = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload(safe_merge=True)
    merged.generation_config = transformers.GenerationConfig()  # saving refuses some that the hub holds
    merged.to(getattr(torch, dtype)).save_pretrained(target)
    (target / "generation_config.json").unlink(missing_ok=True)
    if (generation := files.weights_folder / "generation_config.json").exists():
        shutil.copyfile(generation, target / generation.name)


def _card(config: Config, files: ModelFiles, chosen: Chosen, evaluations: Mapping[int, Any], merge: bool) -> str:
    """It may be published, so it names no path and no address."""
    base = Path(config.model).name if files.is_folder else config.model
    head = [f"library_name: {'transformers' if merge else 'peft'}", "pipeline_tag: text-generation"]
    head += [f"base_model: {base}"] * (not files.is_folder) + ["tags: [asyncrl, reinforcement-learning, lora]"]
    last = evaluations.get(chosen.step or 0) or {}
    first = evaluations.get(0) or {}
    first = first if not last or first.get("eval_test") == last["eval_test"] else {}
    rows, prompts = [], []
    for name, env in config.env.items():
        rewards = [each.get(f"eval_env/{name}/reward") for each in (first, last)]
        cells = ["not measured" if reward is None else f"{reward:.3f}" for reward in rewards]
        rows.append(
            f"| {name} | `{Path(env.kind).name}` | {config.sampling_for(name).max_tokens} | {' | '.join(cells)} |"
        )
        if env.system_prompt:
            prompts.append(
                f"In {name} it was given the system prompt {json.dumps(env.system_prompt, ensure_ascii=False)}."
            )
    if config.template_args:
        prompts.append(f"Its chat template was given `{json.dumps(config.template_args)}`.")
    library, loader = ("transformers", "AutoModelForCausalLM") if merge else ("peft", "AutoPeftModelForCausalLM")
    paragraphs = [
        "\n".join(["---", *head, "---"]),
        f"# {base}, trained by reinforcement learning",
        f"A LoRA adapter of rank {config.lora.rank} for {base}{', merged into it' * merge}. "
        "The base model's licence applies. "
        f"It was trained with asyncrl for {chosen.step} steps, with the loss `{config.loss.name}` on "
        f"{config.groups_per_step} groups of {config.group_size} a step, at a learning rate of "
        f"{config.optimizer.learning_rate:g}. Those are the run's last settings.",
        "\n".join(
            ["| Environment | Kind | Tokens a reply | Held-out reward before | After |", "|---" * 5 + "|", *rows]
        ),
        *prompts,
        f'```python\nfrom {library} import {loader}\n\nmodel = {loader}.from_pretrained("THIS_FOLDER")\n```',
    ]
    return "\n\n".join(paragraphs) + "\n"
