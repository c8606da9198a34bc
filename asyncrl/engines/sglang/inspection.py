"""What SGLang must be for a run. Each refusal names the flag or the setting to change."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import EngineSettings, Lora
from asyncrl.engines.sglang.client import Client, Refused
from asyncrl.engines.sglang.flags import adapter_slots
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.runtime.errors import UserError

_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
_NEEDED_BESIDE = {"q_proj": ["v_proj"], "k_proj": ["q_proj", "v_proj"], "v_proj": ["q_proj"], "up_proj": ["gate_proj"]}
# It runs other vision-language models without LoRA, or through transformers, where it takes no tokens with an image.
_SEEING = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma3n", "gemma4", "llama4")
_FLAT_TEMPERATURE = 1e4
_SAME_WEIGHTS = 0.1  # nats a token: above bfloat16's rounding


@dataclass(frozen=True)
class Findings:
    signature: list[float]  # the base model's logprobs of a fixed text
    sequence: int
    prompt: int
    ranks: int

    def has_weights_of(self, earlier: "Findings") -> bool:
        gaps = [abs(now - then) for now, then in zip(self.signature, earlier.signature, strict=True)]
        return sum(gaps) / len(gaps) < _SAME_WEIGHTS


def require_servable(files: ModelFiles, lora: Lora) -> None:
    """SGLang joins these layers into one, and drops or chokes on an adapter that lacks the part that it looks for."""
    if files.images.sees and not files.config.model_type.startswith(_SEEING):
        raise UserError(f'SGLang cannot adapt a {files.config.model_type} model. Set rollout.engine = "torch".')
    skeleton = ModelLayout(files)
    targets, available = skeleton.targets(lora), skeleton.targets(Lora())
    for target in targets:
        for partner in _NEEDED_BESIDE.get(target, []):
            if partner in available and partner not in targets:
                raise UserError(
                    f"SGLang cannot adapt {target} without {partner}. Add it to lora.targets, or set "
                    'rollout.engine = "torch".'
                )


async def inspect(client: Client, config: EngineSettings, files: ModelFiles, targets: Collection[str]) -> Findings:
    seconds = config.rollout.sglang.stall_timeout
    info = await client.call("/server_info", seconds=seconds) | await client.call("/model_info", seconds=seconds)
    faults = list(_faults(info, config, files, targets))
    if not faults:
        with suppress(Refused):  # there is no such adapter: the call only tries the key
            await client.call("/unload_lora_adapter", {"lora_name": secrets.token_hex(8)}, seconds=seconds, admin=True)
        if not await _applies_temperature(client, seconds):
            faults = ["reports logprobs from before the temperature. Unset SGLANG_RETURN_ORIGINAL_LOGPROB for it."]
    if faults:
        where = "" if config.rollout.attaches else "\nIts flags are set with rollout.sglang.args."
        raise UserError("\n".join(f"SGLang at {client.url} {fault}" for fault in faults) + where)
    body = {"input_ids": list(range(40, 56)), "sampling_params": {"max_new_tokens": 1}, "logprob_start_len": 0}
    answer = await client.call("/generate", body | {"return_logprob": True}, seconds=seconds)
    signature = [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"][1:]]
    return Findings(signature, info["max_req_len"], info["max_req_input_len"], info["tp_size"] * info["pp_size"])


def _faults(
    info: Mapping[str, Any], config: EngineSettings, files: ModelFiles, targets: Collection[str]
) -> Iterator[str]:
    if "max_req_len" not in info:
        yield f"is version {info.get('version')}, which does not state its limits. Install sglang 1.0.1 or later."
        return
    if info["model_type"] != files.config.model_type:
        yield f"serves another model ({info['model_path']}). Start it with --model-path {config.model}."
    if not info["enable_lora"]:
        yield (
            f"has LoRA off. Start it with --enable-lora --max-lora-rank {config.lora.rank} --lora-target-modules all "
            f"--max-device-loras {adapter_slots(config) + 1}."
        )
    else:
        if (rank := info["max_lora_rank"]) and rank < config.lora.rank:
            yield f"takes adapters up to rank {rank}. Start it with --max-lora-rank {config.lora.rank}."
        offered = {_FUSED.get(name, name) for name in info["lora_target_modules"] or ["all"]}
        if "all" not in offered and (lacking := [name for name in targets if _FUSED.get(name, name) not in offered]):
            yield f"cannot adapt {', '.join(lacking)}. Start it with --lora-target-modules all."
    if config.dtype == "float32" and info["dtype"] not in ("float32", "float"):
        yield 'is less exact than this float32 run. Start it with --dtype float32, or set dtype = "bfloat16".'
    if info["dp_size"] != 1:
        yield "cannot load adapters while it runs. Start it without --dp-size, and run a server for each replica."
    if not info.get("admin_api_key", True):
        yield "takes no adapters. Start it with --admin-api-key, and set SGLANG_ADMIN_API_KEY to the same."
    for key in ("preferred_sampling_params", "enable_watermark", "skip_tokenizer_init"):
        if info.get(key):
            yield f"would not sample as it is asked to. Start it without --{key.replace('_', '-')}."


async def _applies_temperature(client: Client, seconds: float) -> bool:
    """At so high a temperature every token is as likely as any other, which no model's own logprobs are."""
    params = {"max_new_tokens": 8, "temperature": _FLAT_TEMPERATURE, "ignore_eos": True}
    body = {"input_ids": [1, 2, 3], "sampling_params": params, "return_logprob": True}
    answer = await client.call("/generate", body, seconds=seconds)
    logprobs = [logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"]]
    return bool(max(logprobs) - min(logprobs) < 0.05)
