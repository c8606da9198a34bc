"""Keeps the adapter, tool format, prompts and maths of a run of the first release, whose config meant something else.

An empty `lora.targets` meant every linear layer of the decoder, routers too, and no experts. But in some mixtures peft
took "gate_proj", "up_proj" and "down_proj" to mean the experts as well, with twice the rank for the fused matrix.
That release also knew fewer tool-call formats, and gave every other model the plain one. Its prompts had
nothing but a row's main field.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import peft
import torch

from asyncrl.config.first_defaults import with_first_defaults
from asyncrl.config.schema import Common, Config, Lora
from asyncrl.config.stages import RewardModelConfig
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.models.stored_adapter import lora_of
from asyncrl.rendering import tool_calls
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.tool_format import PLAIN_TOOLS
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger

C = TypeVar("C", bound=Common)

_DEFAULTS_FACT = "lora_defaults"
_FIRST_DEFAULTS = 1
_CURRENT_DEFAULTS = 2
_FIRST_PARSERS = (
    tool_calls.tagged_json,
    tool_calls.bare_json,
    tool_calls.mistral,
    tool_calls.deepseek,
    tool_calls.function_tags,
    tool_calls.key_tags,
)


def is_first_release_run(ledger: Ledger) -> bool:
    return ledger.known("lora.rank") is not None and ledger.known(_DEFAULTS_FACT) != _CURRENT_DEFAULTS


def record_defaults(ledger: Ledger) -> None:
    """Records which release's defaults the run began with. Call it before the run's `[lora]` is first recorded."""
    ledger.fact(_DEFAULTS_FACT, _FIRST_DEFAULTS if is_first_release_run(ledger) else _CURRENT_DEFAULTS)


def with_first_release_maths(config: C) -> C:
    """Returns the config with the first release's defaults, if that release began the run."""
    folder = RunFolder(config.run_dir)
    if not folder.ledger.exists():
        return config
    with Ledger.open(folder.ledger) as ledger:
        return with_first_defaults(config) if is_first_release_run(ledger) else config


def with_first_release_tools(config: C, files: ModelFiles, folder: RunFolder) -> C:
    """Returns the config with the plain tool format, if the run began with that one and would now get another."""
    if isinstance(config, RewardModelConfig) or PLAIN_TOOLS in config.template_args or not folder.ledger.exists():
        return config
    with Ledger.open(folder.ledger) as ledger:
        if not is_first_release_run(ledger):
            return config
    if has_first_release_tool_format(files, config.template_args):
        return config
    return config.model_copy(update={"template_args": {**config.template_args, PLAIN_TOOLS: True}})


def has_first_release_tool_format(files: ModelFiles, template_args: Mapping[str, Any]) -> bool:
    """Returns whether the first release wrote and read this model's tool calls as they now are."""
    now = Renderer.of(files, template_args).tool_format
    calls = now.parse(now.example_call)
    had_parser = any(parse(now.example_call) == calls for parse in _FIRST_PARSERS)
    was_native = now.call_style == "native" and had_parser and not now.needs_calls
    return was_native or now.call_style == "tagged"


def with_first_release_prompts(config: C, folder: RunFolder) -> C:
    """Returns the config without `extra_fields`, if the first release began the run and the config does not choose."""
    if not isinstance(config, Config) or not folder.ledger.exists():
        return config
    with Ledger.open(folder.ledger) as ledger:
        if not is_first_release_run(ledger):
            return config
    envs = dict(config.env)
    for name, env in config.env.items():
        if env.data and env.uses_extra_fields and env.extras.extra_fields is None:
            envs[name] = env.model_copy(update={"asyncrl": env.extras.model_copy(update={"extra_fields": False})})
    return config.model_copy(update={"env": envs})


def first_release_lora(files: ModelFiles, lora: Lora) -> Lora | None:
    """Returns the table that now gives the adapter which `lora` gave in the first release, if it gave one."""
    layout = layout_of(files)
    targets = sorted(set(lora.targets) or layout.decoder_layer_names)
    if lora.expert_rank is not None or not set(targets) <= layout.decoder_layer_names:
        return None
    if not layout.experts:
        return Lora(rank=lora.rank, alpha=lora.alpha, targets=targets)

    modules: list[str] | str = targets
    if layout.language_model_path:
        modules = rf"{re.escape(layout.language_model_path)}\.(.*\.)?({'|'.join(targets)})"
    with torch.device("meta"):
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules)
        try:
            model = peft.get_peft_model(files.loader.from_config(files.config), config)
        except ValueError:  # For example, "up_proj" without "gate_proj" names half of the experts' fused matrix.
            return None
    names = [name.replace(".default", "") for name, weight in model.named_parameters() if weight.requires_grad]
    return lora_of(files, model.peft_config["default"].to_dict(), names)
