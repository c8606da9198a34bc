"""Chooses between the embedded engine and SGLang, and creates the engine."""

import importlib.util
from collections.abc import Callable

import torch

from asyncrl.config.schema import EngineSettings, Lora
from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.engines.sglang import SGLangEngine
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.models.device import claim_device, cpu_has, has_bfloat16, pick_device
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError


def uses_sglang(rollout: Rollout) -> bool:
    """Returns whether these settings select SGLang on this machine. Raises if they demand it and it cannot be had."""
    can_start = bool(rollout.sglang.command) or importlib.util.find_spec("sglang") is not None
    if rollout.engine == "auto":
        return rollout.attaches or (can_start and rollout.device != "cpu" and torch.cuda.is_available())
    if rollout.engine == "sglang" and not (rollout.attaches or can_start):
        raise UserError(
            "SGLang is not installed here. In asyncrl's folder run: pip install '.[sglang]'. Or set "
            "rollout.sglang.command to start it from another environment, or rollout.url to a running server."
        )
    return rollout.engine == "sglang"


def takes_adapter(rollout: Rollout, files: ModelFiles, engine_lora: Lora, lora: Lora) -> bool:
    """Returns whether an engine that was opened for adapters of the shape `engine_lora` can load one of `lora`."""
    if not uses_sglang(rollout):
        return True
    largest = ServedAdapter(files, engine_lora, "float32")
    served = ServedAdapter(files, lora, "float32")
    return served.rank <= largest.rank and set(served.spec.targets) <= set(largest.spec.targets)


def require_quantisation(rollout: Rollout) -> None:
    """Refuses a quantisation that this machine's engine cannot do. Without VNNI, torch multiplies in a plain loop."""
    if not rollout.quantisation:
        return
    asks_for_other = rollout.engine == "sglang" or rollout.device == "cuda"
    if asks_for_other or uses_sglang(rollout) or pick_device(rollout).type != "cpu" or not cpu_has("avx512_vnni"):
        raise UserError(
            f'rollout.quantisation = "{rollout.quantisation}" needs the embedded engine, on a CPU with AVX-512 VNNI. '
            "Leave it out here: rollout.quantisation="
        )


def open_engine(
    config: EngineSettings, files: ModelFiles, run: str, report: Callable[[str], None], *, base_only: bool = False
) -> Engine:
    """Returns the engine that `config` selects, not yet running. It may load the model, so call it in a thread.

    `run` identifies the run in the names of its adapters on SGLang. For as long as the engine lives, it calls `report`
    with a sentence whenever the operator should know something. `base_only` promises that no adapter will be loaded.
    """
    rollout = config.rollout
    require_quantisation(rollout)
    if uses_sglang(rollout):
        return SGLangEngine(config, files, run, report, base_only=base_only)
    device = pick_device(rollout)
    products = f", with {rollout.quantisation} products" if rollout.quantisation else ""
    message = f"Sampling with the embedded engine on {device} in {config.dtype}{products}."
    if config.dtype == "bfloat16" and not has_bfloat16(device):
        message += ' It only emulates bfloat16, so a run with dtype = "float32" would sample faster.'
    if device.type == "cuda" and rollout.engine == "auto":
        message += " SGLang is not installed, and would be faster."
    report(message)
    lora = None if base_only else config.lora
    return EmbeddedEngine(files, config.dtype, claim_device(rollout), lora, rollout.max_sequences, rollout.quantisation)
