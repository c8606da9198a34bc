"""The part of `asyncrl check` that shows which engine an RL run would use here, and how much memory."""

import shlex
import shutil

import torch

from asyncrl.cli.check_output import show_warning
from asyncrl.cli.memory_needs import LOGITS_BYTES, measure, running_sequences
from asyncrl.config import Config
from asyncrl.config.placement import Placement, place
from asyncrl.config.services import SGLang
from asyncrl.config.shares import Footprint, MemoryNeeds, overcommitment, share_memory
from asyncrl.engines.choice import require_quantisation, uses_sglang
from asyncrl.engines.sglang.flags import adapter_slots
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.targets import require_servable
from asyncrl.models.compiler import may_compile
from asyncrl.models.device import claim_device
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.models.memory import sizes
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import run_dtype
from asyncrl.training.budget import is_sharded, microbatch_threads, token_budget


def show_engine(config: Config, files: ModelFiles) -> None:
    """Prints the engine that workers here would use.

    A fault is only a warning, because workers on other machines may have what this one lacks.
    """
    try:
        require_quantisation(config.rollout)
        if uses_sglang(config.rollout):
            _show_sglang(config, files)
        else:
            _show_embedded_engine(config)
    except UserError as error:
        show_warning(str(error))


def show_memory(config: Config, files: ModelFiles, sequence_tokens: int) -> None:
    """Prints the memory that the learner and a worker need for sequences of this length, and their GPUs."""
    gpu_count = torch.cuda.device_count()
    placement = place(config, gpu_count) if gpu_count else None
    learner = config.learner
    if placement and placement.shared_gpus:
        placement = _show_shares(config, files, placement, sequence_tokens)
        learner = learner.model_copy(update={"memory_fraction": placement.learner.memory_fraction})
    device = claim_device(learner)  # The microbatch and the sharding follow from the learner's share.
    dtype = run_dtype(config, files, device)
    size = sizes(files, config.lora, dtype)

    ranks = config.learner.ranks
    shards = ranks if is_sharded(config.learner, ranks, files, config.lora, dtype, device) else 1
    microbatch_tokens = token_budget(config.learner.pack_tokens, device, size, shards, may_compile(device))
    microbatch_bytes = microbatch_threads(device) * microbatch_tokens * size.activations
    long_sequence_bytes = sequence_tokens * size.recomputed
    learner_bytes = {
        "weights": size.weights // shards,
        "adapter and Adam": size.optimizer,
        "activations": max(microbatch_bytes, long_sequence_bytes) + LOGITS_BYTES,
    }

    in_flight = config.window * config.group_size
    workers = len(placement.workers) if placement else config.rollout.workers
    sequences = running_sequences(config, workers or 1)
    adapter_bytes = size.adapter
    if config.rollout.engine != "torch":  # SGLang pads the experts' factors to the adapter's largest rank.
        served = ServedAdapter(files, config.lora, dtype)
        adapter_bytes = size.adapter * served.parameters // served.spec.parameters
    worker_bytes = {
        "weights": size.weights + adapter_slots(config) * adapter_bytes,
        f"cache for {sequences} sequences": sequences * sequence_tokens * size.cache,
    }

    if config.rollout.quantisation:
        worker_bytes["8-bit copy"] = layout_of(files).parameters

    learner_label = "The learner:" if ranks == 1 else "Each rank:  "
    say(f"\nMemory in {dtype}, roughly, for sequences of {sequence_tokens} tokens:", "bold")
    say(f"  {learner_label} {_in_gigabytes(learner_bytes)}")
    say(f"  A worker:    {_in_gigabytes(worker_bytes)}")
    say(f"max_lag = {config.max_lag} allows {in_flight} sequences in flight, over all workers.")
    say("The cache is an upper bound. With less room, lower rollout.max_sequences; SGLang does so itself.", "dim")
    if placement:
        say(str(placement))
    elif config.dtype == "auto" and dtype == "float32":
        say("There is no GPU here. For a GPU's figures, add dtype=bfloat16.")
    else:
        say("There is no GPU here.")


def _show_shares(config: Config, files: ModelFiles, placement: Placement, sequence_tokens: int) -> Placement:
    """Prints how `train` would divide the memory of the shared GPUs, and returns the placement with those shares.

    A fault is only a warning, because the run may be meant for other machines.
    """
    try:
        gpu_bytes, needs = measure(config, files, placement)
        if placement.lacks_shares:
            placement = share_memory(placement, gpu_bytes, needs, config.rollout.max_sequences)
    except UserError as error:
        show_warning(f"`asyncrl train` would not start here. {error}")
        return placement

    say(f"\nShares of a GPU of {gpu_bytes / 1e9:.1f} GB, for sequences of {needs.sequence_tokens} tokens:", "bold")
    shared = set(placement.shared_gpus)
    if shared & set(placement.learner.gpus):
        share_bytes = (placement.learner.memory_fraction or 1) * gpu_bytes
        say(f"  The learner: {_in_gigabytes(_parts_of_share(share_bytes, needs.learner, 'activations'))}")
    share_bytes = min(worker.memory_fraction or 1 for worker in placement.workers) * gpu_bytes
    say(f"  A worker:    {_in_gigabytes(_parts_of_share(share_bytes, needs.worker, _cache_label(needs, share_bytes)))}")
    if warning := overcommitment(placement, gpu_bytes, needs):
        show_warning(warning)
    if sequence_tokens > needs.sequence_tokens:
        show_warning(
            f"this run has sequences of {sequence_tokens} tokens, more than the shares allow for. If memory runs out, "
            "set learner.memory_fraction and rollout.memory_fraction."
        )
    return placement


def _cache_label(needs: MemoryNeeds, share_bytes: float) -> str:
    return f"cache for {needs.sequences_in(share_bytes)} sequences"


def _parts_of_share(share_bytes: float, footprint: Footprint, working_memory: str) -> dict[str, int]:
    return {
        "weights and adapters": footprint.weights,
        working_memory: max(0, int(share_bytes) - footprint.weights),
        "runtime": footprint.runtime,
    }


def _show_embedded_engine(config: Config) -> None:
    say("\nWorkers here would sample with the embedded engine.")
    if config.rollout.url or config.rollout.sglang != SGLang():
        show_warning("it does not use rollout.url or [rollout.sglang]. See rollout.engine.")


def _show_sglang(config: Config, files: ModelFiles) -> None:
    """Raises if SGLang could not serve the model, or could not be started here."""
    rollout = config.rollout
    server = f"at {rollout.url}" if rollout.url else "which they start"
    say(f"\nWorkers here would sample with SGLang, {server}.")
    require_servable(files, config.lora)
    if rollout.sglang.command and not rollout.url:
        program = shlex.split(rollout.sglang.command)[0]
        if not shutil.which(program):
            raise UserError("rollout.sglang.command names a program that is not here.")


def _in_gigabytes(parts: dict[str, int]) -> str:
    """Returns the total of these byte counts, and then each of them."""
    details = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items())
    return f"{sum(parts.values()) / 1e9:.1f} GB ({details})"
