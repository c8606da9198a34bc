"""Checks that SGLang can serve a run. Each refusal names the flag or the setting to change."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import EngineSettings, Lora
from asyncrl.engines.sglang.client import Client, Refused
from asyncrl.engines.sglang.flags import max_device_loras
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError

# SGLang fuses these layers.
_FUSED_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
# It ignores, or fails on, an adapter that has one part of a fused layer without these other parts.
_REQUIRED_PARTNERS = {
    "q_proj": ["v_proj"],
    "k_proj": ["q_proj", "v_proj"],
    "v_proj": ["q_proj"],
    "up_proj": ["gate_proj"],
}
# It runs other vision-language models without LoRA, or through transformers, where it takes no token ids with an image.
_VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma3n", "gemma4", "llama4")
_FLAGS_THAT_CHANGE_SAMPLING = ("preferred_sampling_params", "enable_watermark", "skip_tokenizer_init")

_FLAT_TEMPERATURE = 1e4
_FLAT_LOGPROB_SPREAD = 0.05
_SAME_WEIGHTS_GAP = 0.1  # In nats a token. It is above the rounding error of bfloat16.


@dataclass(frozen=True)
class ServerInfo:
    """What the inspection of a server found."""

    fingerprint: list[float]  # The base model's logprobs of some fixed tokens.
    max_sequence_tokens: int
    max_prompt_tokens: int
    ranks: int

    def has_same_weights(self, other: "ServerInfo") -> bool:
        gaps = [abs(ours - theirs) for ours, theirs in zip(self.fingerprint, other.fingerprint, strict=True)]
        return sum(gaps) / len(gaps) < _SAME_WEIGHTS_GAP


def require_servable(files: ModelFiles, lora: Lora) -> None:
    """Raises `UserError` if no SGLang server could apply such an adapter to this model."""
    model_type = files.config.model_type
    if files.images.is_supported and not model_type.startswith(_VISION_FAMILIES):
        raise UserError(f'SGLang cannot adapt a {model_type} model. Set rollout.engine = "torch".')
    spec = AdapterSpec(files, lora)
    for target in spec.targets:
        for partner in _REQUIRED_PARTNERS.get(target, []):
            if partner in spec.all_targets and partner not in spec.targets:
                raise UserError(
                    f"SGLang cannot adapt {target} without {partner}. Add it to lora.targets, or set "
                    'rollout.engine = "torch".'
                )


async def inspect_server(
    client: Client, config: EngineSettings, files: ModelFiles, targets: Collection[str]
) -> ServerInfo:
    """Returns a running server's limits and fingerprint, or raises a `UserError` that lists what is wrong with it."""
    seconds = config.rollout.sglang.stall_timeout
    info = await client.call("/server_info", seconds=seconds)
    info |= await client.call("/model_info", seconds=seconds)
    faults = list(_settings_faults(info, config, files, targets))
    if not faults:
        await _check_admin_key(client, seconds)
        if not await _logprobs_follow_temperature(client, seconds):
            faults = ["reports logprobs from before the temperature. Unset SGLANG_RETURN_ORIGINAL_LOGPROB for it."]
    if faults:
        lines = [f"SGLang at {client.url} {fault}" for fault in faults]
        if not config.rollout.attaches:
            lines.append("Its flags are set with rollout.sglang.args.")
        raise UserError("\n".join(lines))
    return ServerInfo(
        fingerprint=await _fingerprint(client, seconds),
        max_sequence_tokens=info["max_req_len"],
        max_prompt_tokens=info["max_req_input_len"],
        ranks=info["tp_size"] * info["pp_size"],
    )


def _settings_faults(
    info: Mapping[str, Any], config: EngineSettings, files: ModelFiles, targets: Collection[str]
) -> Iterator[str]:
    """Yields what is wrong with the settings that a server reports. Each fault continues "SGLang at URL ..."."""
    if "max_req_len" not in info:
        yield f"is version {info.get('version')}, which does not state its limits. Install sglang 1.0.1 or later."
        return
    if info["model_type"] != files.config.model_type:
        yield f"serves another model ({info['model_path']}). Start it with --model-path {config.model}."
    yield from _lora_faults(info, config, targets)
    if config.dtype == "float32" and info["dtype"] not in ("float32", "float"):
        yield 'is less exact than this float32 run. Start it with --dtype float32, or set dtype = "bfloat16".'
    if info["dp_size"] != 1:
        yield "cannot load adapters while it runs. Start it without --dp-size, and run a server for each replica."
    if not info.get("admin_api_key", True):
        yield "takes no adapters. Start it with --admin-api-key, and set SGLANG_ADMIN_API_KEY to the same."
    for name in _FLAGS_THAT_CHANGE_SAMPLING:
        if info.get(name):
            yield f"would not sample as it is asked to. Start it without --{name.replace('_', '-')}."


def _lora_faults(info: Mapping[str, Any], config: EngineSettings, targets: Collection[str]) -> Iterator[str]:
    if not info["enable_lora"]:
        yield (
            f"has LoRA off. Start it with --enable-lora --max-lora-rank {config.lora.rank} --lora-target-modules all "
            f"--max-device-loras {max_device_loras(config)}."
        )
        return
    max_rank = info["max_lora_rank"]
    if max_rank and max_rank < config.lora.rank:
        yield f"takes adapters up to rank {max_rank}. Start it with --max-lora-rank {config.lora.rank}."
    offered = {_FUSED_NAMES.get(name, name) for name in info["lora_target_modules"] or ["all"]}
    missing = [name for name in targets if _FUSED_NAMES.get(name, name) not in offered]
    if missing and "all" not in offered:
        yield f"cannot adapt {', '.join(missing)}. Start it with --lora-target-modules all."


async def _check_admin_key(client: Client, seconds: float) -> None:
    """Raises `UserError` if the admin key is wrong. It tries the key by unloading an adapter that does not exist."""
    with suppress(Refused):
        await client.call("/unload_lora_adapter", {"lora_name": secrets.token_hex(8)}, seconds=seconds, admin=True)


async def _logprobs_follow_temperature(client: Client, seconds: float) -> bool:
    """Returns whether the server's logprobs are taken after the temperature.

    At a huge temperature all tokens are equally likely, which is never true of a model's raw logprobs.
    """
    params = {"max_new_tokens": 8, "temperature": _FLAT_TEMPERATURE, "ignore_eos": True}
    body = {"input_ids": [1, 2, 3], "sampling_params": params, "return_logprob": True}
    answer = await client.call("/generate", body, seconds=seconds)
    logprobs: list[float] = [logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"]]
    return max(logprobs) - min(logprobs) < _FLAT_LOGPROB_SPREAD


async def _fingerprint(client: Client, seconds: float) -> list[float]:
    body = {
        "input_ids": list(range(40, 56)),
        "sampling_params": {"max_new_tokens": 1},
        "logprob_start_len": 0,
        "return_logprob": True,
    }
    answer = await client.call("/generate", body, seconds=seconds)
    return [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"][1:]]
