"""Knows which layers SGLang can adapt, and what it calls them. A family's exceptions are in its `SGLangLora`."""

import json
from collections.abc import Collection

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import EXPERTS, AdapterSpec
from asyncrl.models.family import ModelFamily
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import short_name
from asyncrl.runtime.errors import UserError

# The layers that SGLang fuses into one.
_FUSED_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj_with_mqa",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj_with_mqa",
}
# It ignores, or fails on, an adapter that has one part of a fused layer without these other parts.
_REQUIRED_PARTNERS = {
    "q_proj": ["v_proj"],
    "k_proj": ["q_proj", "v_proj"],
    "v_proj": ["q_proj"],
    "up_proj": ["gate_proj"],
    "q_a_proj": ["kv_a_proj_with_mqa"],
    "kv_a_proj_with_mqa": ["q_a_proj"],
}
# The layers that --lora-target-modules accepts by name, and those that only its value "all" reaches.
_NAMED_TARGETS = {*_FUSED_NAMES, "qkv_proj", "o_proj", "gate_up_proj", "down_proj", "q_b_proj", "kv_b_proj"}
_OTHER_TARGETS = {
    "in_proj",
    "in_proj_qkvz",
    "out_proj",
    "fc1_latent_proj",
    "fc2_latent_proj",
    "wq_b",
    "wk",
    "weights_proj",
}
# It adapts the routed experts if it is given both of these, whatever their own matrices are called.
_EXPERT_TARGETS = ("gate_up_proj", "down_proj")
_EXPERT_MATRICES = {"gate_up_proj", "up_proj", "down_proj"}
# It runs other vision-language models without LoRA, or through transformers, where it takes no token ids with an image.
_VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llama4")

_USE_EMBEDDED_ENGINE = 'rollout.engine = "torch"'


def require_servable(files: ModelFiles, lora: Lora | None) -> None:
    """Raises `UserError` if no SGLang server could run this model with such an adapter, or for None without one."""
    model_type = files.config.model_type
    if files.images.is_supported and not model_type.startswith(_VISION_FAMILIES):
        raise UserError(f"SGLang cannot serve a {model_type} model for asyncrl. Set {_USE_EMBEDDED_ENGINE}.")
    if lora is None:
        return
    spec = AdapterSpec(files, lora)
    impossible = _impossible_targets(spec, files)
    possible = [target for target in spec.default_targets if target not in impossible]
    refused = [target for target in spec.targets if target in impossible]
    if not files.family.sglang.is_supported or (refused and not possible):
        raise UserError(f"SGLang cannot adapt any layer of a {model_type} model. Set {_USE_EMBEDDED_ENGINE}.")
    if refused:
        remaining = [target for target in spec.targets if target not in impossible]
        raise UserError(
            f"SGLang cannot adapt {', '.join(refused)} in a {model_type} model. "
            f"Set lora.targets = {json.dumps(remaining or possible)}, or {_USE_EMBEDDED_ENGINE}."
        )
    for target in spec.targets:
        for partner in _partners(target, spec, files.family):
            if partner not in spec.targets:
                raise UserError(
                    f"SGLang cannot adapt {target} without {partner}. Add it to lora.targets, or set "
                    f"{_USE_EMBEDDED_ENGINE}."
                )


def server_targets(spec: AdapterSpec, family: ModelFamily) -> list[str]:
    """Returns the adapter's `target_modules` as SGLang must read them."""
    names = {family.sglang.fused.get(target, target) for target in spec.targets if target != EXPERTS}
    if spec.experts:
        names.update(_EXPERT_TARGETS)
    return sorted(names)


def target_flag(targets: Collection[str], spec: AdapterSpec) -> list[str]:
    """Returns the values of --lora-target-modules for these `server_targets`.

    "all" also reserves memory for the embeddings, and some models do not start with it, so it is the last resort.
    """
    # Given by name, "up_proj" means the fused layer, which an MLP without a gate does not have.
    has_lone_up_proj = "up_proj" in targets and "gate_proj" not in spec.all_targets
    if has_lone_up_proj or not set(targets) <= _NAMED_TARGETS:
        return ["all"]
    return list(targets)


def missing_targets(needed: Collection[str], offered: Collection[str]) -> list[str]:
    """Returns the values of --lora-target-modules that are needed, and that a server's own values do not cover."""
    if "all" in offered:
        return []
    fused = {_FUSED_NAMES.get(name, name) for name in offered}
    return [name for name in needed if _FUSED_NAMES.get(name, name) not in fused]


def _impossible_targets(spec: AdapterSpec, files: ModelFiles) -> set[str]:
    """Returns the model's targets that SGLang cannot adapt, whichever others are chosen."""
    family = files.family.sglang
    known = {*_NAMED_TARGETS, *_OTHER_TARGETS, *family.fused}
    if all(set(matrices) <= _EXPERT_MATRICES for matrices in spec.layout.experts.values()):
        known.add(EXPERTS)
    impossible = {target for target in spec.all_targets if target not in known or target in family.lacks}
    if not files.images.is_supported:
        impossible.update(family.text_class_lacks)
    for path in spec.layout.linear:
        name = short_name(path)
        parent = path.removesuffix(name)
        if any(parent + partner not in spec.layout.linear for partner in _partners(name, spec, files.family)):
            impossible.add(name)
    return impossible


def _partners(target: str, spec: AdapterSpec, family: ModelFamily) -> list[str]:
    """Returns the layers beside this one that must be adapted with it."""
    fused = family.sglang.fused
    if target in fused:
        return [name for name in fused if fused[name] == fused[target] and name != target]
    if target == "up_proj" and "gate_proj" not in spec.all_targets:
        return []
    return _REQUIRED_PARTNERS.get(target, [])
