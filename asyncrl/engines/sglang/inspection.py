"""Checks that a running server can serve a run. Each refusal names the flag or the setting to change."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import EngineSettings
from asyncrl.engines.sglang.client import Client, Refused
from asyncrl.engines.sglang.flags import max_device_loras
from asyncrl.engines.sglang.routes import routes_fault
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.targets import missing_targets, target_flag
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError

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
    routes_fault: str | None  # Why it cannot return the experts that it chose, if it cannot.

    def has_same_weights(self, other: "ServerInfo") -> bool:
        gaps = [abs(ours - theirs) for ours, theirs in zip(self.fingerprint, other.fingerprint, strict=True)]
        return sum(gaps) / len(gaps) < _SAME_WEIGHTS_GAP


async def inspect_server(
    client: Client, config: EngineSettings, files: ModelFiles, served: ServedAdapter | None
) -> ServerInfo:
    """Returns a running server's limits and fingerprint, or raises a `UserError` that lists what is wrong with it."""
    seconds = config.rollout.sglang.stall_timeout
    info = await client.call("/server_info", seconds=seconds)
    info |= await client.call("/model_info", seconds=seconds)
    faults = list(_settings_faults(info, config, files, served))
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
        routes_fault=routes_fault(info),
    )


def _settings_faults(
    info: Mapping[str, Any], config: EngineSettings, files: ModelFiles, served: ServedAdapter | None
) -> Iterator[str]:
    """Yields what is wrong with the settings that a server reports. Each fault continues "SGLang at URL ..."."""
    if "max_req_len" not in info:
        yield f"is version {info.get('version')}, which does not state its limits. Install sglang 1.0.1 or later."
        return
    if info["model_type"] != files.config.model_type:
        yield f"serves another model ({info['model_path']}). Start it with --model-path {config.model}."
    if served:
        yield from _lora_faults(info, config, served)
    if config.dtype == "float32" and info["dtype"] not in ("float32", "float"):
        yield 'is less exact than this float32 run. Start it with --dtype float32, or set dtype = "bfloat16".'
    if info["dp_size"] != 1:
        yield "cannot load adapters while it runs. Start it without --dp-size, and run a server for each replica."
    if not info.get("admin_api_key", True):
        yield "takes no adapters. Start it with --admin-api-key, and set SGLANG_ADMIN_API_KEY to the same."
    for name in _FLAGS_THAT_CHANGE_SAMPLING:
        if info.get(name):
            yield f"would not sample as it is asked to. Start it without --{name.replace('_', '-')}."


def _lora_faults(info: Mapping[str, Any], config: EngineSettings, served: ServedAdapter) -> Iterator[str]:
    needed = target_flag(served.targets, served.spec)
    targets_flag = f"--lora-target-modules {' '.join(needed)}"
    if served.needs_unfused_experts and not info.get("disable_shared_experts_fusion"):
        yield "may leave the shared experts without their adapter. Start it with --disable-shared-experts-fusion."
    if not info["enable_lora"]:
        yield (
            f"has LoRA off. Start it with --enable-lora --max-lora-rank {served.rank} {targets_flag} "
            f"--max-device-loras {max_device_loras(config)}."
        )
        return
    max_rank = info["max_lora_rank"]
    if max_rank and max_rank < served.rank:
        yield f"takes adapters up to rank {max_rank}. Start it with --max-lora-rank {served.rank}."
    if missing_targets(needed, info["lora_target_modules"] or ["all"]):
        yield f"cannot adapt all of {', '.join(served.spec.targets)}. Start it with {targets_flag}."
    if served.spec.experts and info.get("experts_shared_outer_loras"):
        yield "takes no adapter with factors for each expert. Start it without --experts-shared-outer-loras."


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
