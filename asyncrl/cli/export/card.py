"""The README of an export. It may be published, so it names no path and no address."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.stages import StageConfig
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.progress import held_out_figures
from asyncrl.store.choosing import StoredAdapter
from asyncrl.weights.adapter import attributes_of

_METHODS = {
    "rl": "reinforcement learning",
    "sft": "supervised fine-tuning",
    "dpo": "direct preference optimisation",
    "reward-model": "reward modelling",
    "offline": "offline reinforcement learning",
}


def card(
    config: Config | StageConfig, files: ModelFiles, chosen: StoredAdapter, evaluations: Mapping[int, Any], merge: bool
) -> str:
    base, method = Path(config.model).name if files.is_folder else config.model, _METHODS[config.stage]
    attributes = attributes_of(chosen.peft_config)
    task, kind = ("text-classification", "SequenceClassification") if attributes else ("text-generation", "CausalLM")
    if files.images.sees and not attributes:
        task, kind = "image-text-to-text", "ImageTextToText"
    head = [f"library_name: {'transformers' if merge else 'peft'}", f"pipeline_tag: {task}"]
    head += [f"base_model: {base}"] * (not files.is_folder) + [f"tags: [asyncrl, {method.replace(' ', '-')}, lora]"]
    last = evaluations.get(chosen.step or 0) or {}
    first = evaluations.get(0) or {}
    first = first if not last or first.get("eval_test") == last["eval_test"] else {}
    batches, results = _of_rl(config, first, last) if isinstance(config, Config) else _of_stage(config, first, last)
    if config.template_args:
        results.append(f"Its chat template was given `{json.dumps(config.template_args)}`.")
    if config.image_args:
        results.append(f"Its image processor, which is in this folder, has `{json.dumps(config.image_args)}`.")
    for number, each in enumerate(attributes):
        results.append(f"`{each.name}` is {each.mean:g} + {each.spread:g} × output {number}, for a whole chat.")
    paragraphs = [
        "\n".join(["---", *head, "---"]),
        f"# {base}, trained by {method}",
        f"A LoRA adapter of rank {config.lora.rank} for {base}{', merged into it' * merge}. "
        "The base model's licence applies. "
        f"It was trained with asyncrl for {chosen.step} steps{' from an earlier adapter' * bool(config.adapter)}, "
        f"with {batches} a step, at a learning rate of {config.optimizer.learning_rate:g}. "
        "Those are the run's last settings.",
        *results,
        _usage(config, kind, merge, len(attributes)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _usage(config: Config | StageConfig, kind: str, merge: bool, labels: int) -> str:
    """It names the dtype, or an adapter would be loaded in that of the base model's files."""
    sees = kind == "ImageTextToText"
    library, loader = ("transformers", f"AutoModelFor{kind}") if merge or sees else ("peft", f"AutoPeftModelFor{kind}")
    reader = "AutoProcessor" if sees else "AutoTokenizer"
    arguments = "" if merge else f', dtype="{config.dtype}"' + f", num_labels={labels}" * bool(labels)
    lines = [
        f"from {library} import {loader}",
        f"from transformers import {reader}\n",
        f'model = {loader}.from_pretrained("THIS_FOLDER"{arguments})',
        f'{"processor" if sees else "tokenizer"} = {reader}.from_pretrained("THIS_FOLDER")',
    ]
    return "\n".join(["```python", *lines, "```"])


def _of_rl(config: Config, first: Mapping[str, Any], last: Mapping[str, Any]) -> tuple[str, list[str]]:
    rows, prompts = ["| Environment | Kind | Tokens a reply | Held-out reward before | After |", "|---" * 5 + "|"], []
    for name, env in config.env.items():
        rewards = [each.get(f"eval_env/{name}/reward") for each in (first, last)]
        cells = ["not measured" if reward is None else f"{reward:.3f}" for reward in rewards]
        rows.append(
            f"| {name} | `{Path(env.kind).name}` | {config.sampling_for(name).max_tokens} | {' | '.join(cells)} |"
        )
        if env.system_prompt:
            prompts.append(f"In {name} it was given the system prompt {_quoted(env.system_prompt)}.")
    batches = f"the loss `{config.loss.name}` on {config.groups_per_step} groups of {config.group_size}"
    return batches, ["\n".join(rows), *prompts]


def _of_stage(config: StageConfig, first: Mapping[str, Any], last: Mapping[str, Any]) -> tuple[str, list[str]]:
    results = [
        f"Held out, {when}: {held_out_figures(each)}." for when, each in (("before", first), ("after", last)) if each
    ]
    if config.system_prompt:
        results.append(f"It was given the system prompt {_quoted(config.system_prompt)}.")
    return f"{config.batch_size} rows", results


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
