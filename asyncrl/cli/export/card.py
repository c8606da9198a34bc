"""The model card of an export. It may be published, so it names no path and no address."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from asyncrl.config import Config
from asyncrl.config.stages import StageConfig
from asyncrl.models.files import PROCESSOR_FILES, ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.monitoring.progress import held_out_figures
from asyncrl.weights.adapter import Attribute, attributes_of

Evaluation: TypeAlias = Mapping[str, Any]

_METHODS = {
    "rl": "reinforcement learning",
    "sft": "supervised fine-tuning",
    "dpo": "direct preference optimisation",
    "reward-model": "reward modelling",
    "offline": "offline reinforcement learning",
}


class _Task(NamedTuple):
    """What the model does, by the hub's name for it and by the end of its `AutoModelFor...` class."""

    pipeline_tag: str
    class_suffix: str


_TEXT = _Task("text-generation", "CausalLM")
_VISION = _Task("image-text-to-text", "ImageTextToText")
_REWARD = _Task("text-classification", "SequenceClassification")


def model_card(
    config: Config | StageConfig, files: ModelFiles, stored: StoredAdapter, evaluations: Mapping[int, Any], merge: bool
) -> str:
    """Returns the README.md of an export: how it was trained, what it scored, and how to load it."""
    base = Path(config.model).name if files.is_folder else config.model
    method = _METHODS[config.stage]
    attributes = attributes_of(stored.peft_config)
    task = _task_of(files, attributes)
    before, after = _comparable_evaluations(evaluations, stored.step or 0)
    if isinstance(config, Config):
        results = _rl_results(config, before, after)
    else:
        results = _stage_results(config, before, after)
    paragraphs = [
        _front_matter(None if files.is_folder else base, method, task, merge),
        f"# {base}, trained by {method}",
        _training_summary(config, base, stored.step, merge),
        *results,
        *_usage_notes(config, attributes),
        _usage_example(config.dtype, files, task, merge, len(attributes)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def adapter_card(files: ModelFiles, stored: StoredAdapter, merge: bool) -> str:
    """Returns the README.md for a PEFT folder, which does not say how it was trained."""
    base = Path(files.name).name if files.is_folder else files.name
    attributes = attributes_of(stored.peft_config)
    task = _task_of(files, attributes)
    merged = ", merged into it" if merge else ""
    paragraphs = [
        _front_matter(None if files.is_folder else base, "fine-tuning", task, merge),
        f"# {base}, fine-tuned",
        f"A LoRA adapter of rank {stored.peft_config['r']} for {base}{merged}. The base model's licence applies.",
        _usage_example("auto", files, task, merge, len(attributes)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _task_of(files: ModelFiles, attributes: Sequence[Attribute]) -> _Task:
    if attributes:
        return _REWARD
    return _VISION if files.images.is_supported else _TEXT


def _comparable_evaluations(evaluations: Mapping[int, Any], step: int) -> tuple[Evaluation, Evaluation]:
    """Returns the evaluations at step 0 and at `step`. The first is left empty if it was on another test."""
    before = evaluations.get(0) or {}
    after = evaluations.get(step) or {}
    if after and before.get("eval_test") != after["eval_test"]:
        return {}, after
    return before, after


def _front_matter(hub_model: str | None, method: str, task: _Task, merge: bool) -> str:
    library = "transformers" if merge else "peft"
    lines = [f"library_name: {library}", f"pipeline_tag: {task.pipeline_tag}"]
    if hub_model:
        lines.append(f"base_model: {hub_model}")
    lines.append(f"tags: [asyncrl, {method.replace(' ', '-')}, lora]")
    return "\n".join(["---", *lines, "---"])


def _training_summary(config: Config | StageConfig, base: str, step: int | None, merge: bool) -> str:
    merged = ", merged into it" if merge else ""
    start = " from an earlier adapter" if config.adapter else ""
    if isinstance(config, Config):
        batch = f"the loss `{config.loss.name}` on {config.groups_per_step} groups of {config.group_size}"
    else:
        batch = f"{config.batch_size} rows"
    return (
        f"A LoRA adapter of rank {config.lora.rank} for {base}{merged}. The base model's licence applies. "
        f"It was trained with asyncrl for {step} steps{start}, with {batch} a step, "
        f"at a learning rate of {config.optimizer.learning_rate:g}. Those are the run's last settings."
    )


def _rl_results(config: Config, before: Evaluation, after: Evaluation) -> list[str]:
    """Returns a table of the environments, and a paragraph for each system prompt."""
    table = ["| Environment | Kind | Tokens a reply | Held-out reward before | After |", "|---|---|---|---|---|"]
    system_prompts = []
    for name, env in config.env.items():
        cells = [name, f"`{Path(env.kind).name}`", str(config.sampling_for(name).max_tokens)]
        for evaluation in (before, after):
            reward = evaluation.get(f"eval_env/{name}/reward")
            cells.append("not measured" if reward is None else f"{reward:.3f}")
        table.append(f"| {' | '.join(cells)} |")
        if env.system_prompt:
            system_prompts.append(f"In {name} it was given the system prompt {_quoted(env.system_prompt)}.")
    return ["\n".join(table), *system_prompts]


def _stage_results(config: StageConfig, before: Evaluation, after: Evaluation) -> list[str]:
    paragraphs = []
    if before:
        paragraphs.append(f"Held out, before: {held_out_figures(before)}.")
    if after:
        paragraphs.append(f"Held out, after: {held_out_figures(after)}.")
    if config.system_prompt:
        paragraphs.append(f"It was given the system prompt {_quoted(config.system_prompt)}.")
    return paragraphs


def _usage_notes(config: Config | StageConfig, attributes: Sequence[Attribute]) -> list[str]:
    """Returns what a user must know to prompt the model as in training, and to read a reward model's outputs."""
    notes = []
    if config.template_args:
        notes.append(f"Its chat template was given `{json.dumps(config.template_args)}`.")
    if config.image_args:
        notes.append(f"Its image processor, which is in this folder, has `{json.dumps(config.image_args)}`.")
    for number, attribute in enumerate(attributes):
        notes.append(
            f"`{attribute.name}` is {attribute.mean:g} + {attribute.spread:g} × output {number}, for a whole chat."
        )
    return notes


def _usage_example(dtype: str, files: ModelFiles, task: _Task, merge: bool, label_count: int) -> str:
    """Returns the code that loads the export."""
    if merge or task == _VISION:
        library = "transformers"
        model_class = f"AutoModelFor{task.class_suffix}"
    else:
        library = "peft"
        model_class = f"AutoPeftModelFor{task.class_suffix}"
    arguments = ['"THIS_FOLDER"']
    if not merge:
        arguments.append(f'dtype="{dtype}"')  # Without it, the dtype would be that of the base model's files.
        if label_count:
            arguments.append(f"num_labels={label_count}")
    imports = []
    quantisation = files.quantisation.config_class
    if quantisation and not merge:  # The adapter was trained on dequantised weights.
        imports.append(quantisation.__name__)
        arguments.append(f"quantization_config={quantisation.__name__}(dequantize=True)")
    loading = [f"model = {model_class}.from_pretrained({', '.join(arguments)})"]
    loaded_dtype = files.config.dtype if dtype == "auto" else getattr(torch, dtype)
    if files.quantisation.method == "mxfp4" and loaded_dtype == torch.float32 and not merge:
        loading.append("model = model.float()  # Some releases of transformers leave the experts in bfloat16.")
    has_processor = task == _VISION and any((files.folder / name).exists() for name in PROCESSOR_FILES)
    preprocessor = "processor" if has_processor else "tokenizer"
    preprocessor_class = f"Auto{preprocessor.title()}"
    lines = [
        "```python",
        f"from {library} import {model_class}",
        f"from transformers import {', '.join([preprocessor_class, *imports])}",
        "",
        *loading,
        f'{preprocessor} = {preprocessor_class}.from_pretrained("THIS_FOLDER")',
        "```",
    ]
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
