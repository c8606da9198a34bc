"""Estimates what a run's learner and workers need of a GPU that they share, from the config and the model's shape.

`asyncrl train` runs this module as a program, so that the launcher does not hold torch in memory for the whole run.
"""

import json
import math
import sys
from dataclasses import asdict, replace

import torch

from asyncrl.config import Config, load_config
from asyncrl.config.placement import Placement, place
from asyncrl.config.shares import Footprint, MemoryNeeds
from asyncrl.engines.choice import uses_sglang
from asyncrl.engines.sglang.flags import adapter_slots, max_device_loras
from asyncrl.engines.sglang.memory import STATES_PER_SEQUENCE, server_memory, state_bytes
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.models.device import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.models.memory import Sizes, sizes
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import find_start, with_start_lora
from asyncrl.training.logprobs import GPU_LOGITS

LOGITS_BYTES = 3 * 4 * GPU_LOGITS  # Three float32 copies of one chunk of logits.
PROMPT_TOKENS = 1024  # The shares are set before the data is read, so every prompt is allowed this many.

_GIB = 1 << 30
_TORCH_RUNTIME = _GIB  # The CUDA context and the kernels, which torch's allocator does not count.
_IDEAL_PACK_TOKENS = 8192
_EMBEDDED_SCRATCH = _GIB  # The activations of a prefill, the logits, and the cache of finished sequences.
_EMBEDDED_GROWTH = 1.5  # The embedded engine's pools grow by half when they are full.
_CLASSIFIER_BYTES = 2 * _GIB


def measure(config: Config, files: ModelFiles, placement: Placement) -> tuple[int, MemoryNeeds]:
    """Returns the memory of the smallest shared GPU, and what the processes need of it."""
    gpu_bytes = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in placement.shared_gpus)
    device = pick_device(config.learner.model_copy(update={"gpus": placement.learner.gpus}))
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, device)})
    return gpu_bytes, memory_needs(config, files, gpu_bytes, len(placement.workers), uses_sglang(config.rollout))


def memory_needs(config: Config, files: ModelFiles, gpu_bytes: int, workers: int, sglang: bool) -> MemoryNeeds:
    """Estimates the needs of the learner and of each of `workers` workers. The config's dtype must not be "auto"."""
    size = sizes(files, config.lora, config.dtype)
    tokens = min(files.context, PROMPT_TOKENS + _longest_episode(config))
    prompt_tokens = min(PROMPT_TOKENS, tokens // 2)
    own_tokens = tokens - prompt_tokens + prompt_tokens // config.group_size  # A group shares its prompt.
    other_models = _other_models_bytes(config)

    if sglang:
        served = ServedAdapter(files, config.lora, config.dtype)
        server = server_memory(config, files, served, max_device_loras(config))
        sequence_bytes = own_tokens * server.token + STATES_PER_SEQUENCE * server.state
        runtime = server.runtime + (other_models + _TORCH_RUNTIME if other_models else 0)
        worker = Footprint(runtime, server.weights, least=server.least_cache(tokens), ideal=0)
    else:
        state = state_bytes(files, itemsize=4)
        sequence_bytes = int(_EMBEDDED_GROWTH * (own_tokens * size.cache + state))
        checkpoints = min(_GIB, 256 * state)
        weights = size.weights + adapter_slots(config) * size.adapter + _EMBEDDED_SCRATCH + checkpoints + other_models
        least = int(_EMBEDDED_GROWTH * (tokens * size.cache + state))
        worker = Footprint(_TORCH_RUNTIME, weights, least, ideal=0)
    worker = replace(worker, ideal=running_sequences(config, workers) * sequence_bytes)
    learner = _learner_footprint(config, size, tokens, gpu_bytes)
    return MemoryNeeds(learner, worker, tokens, max(1, sequence_bytes), engine_queues=sglang)


def running_sequences(config: Config, workers: int) -> int:
    """Returns the most sequences that one of this many workers samples at once for training."""
    return min(
        math.ceil(config.window * config.group_size / workers),
        config.rollout.max_sequences,
        config.rollout.max_groups * config.group_size,
    )


def _learner_footprint(config: Config, size: Sizes, tokens: int, gpu_bytes: int) -> Footprint:
    learner = config.learner
    # By default the ranks shard weights that take over half of their share, which is about half of the GPU.
    is_sharded = 4 * size.weights > gpu_bytes if learner.sharded is None else learner.sharded
    shards = learner.ranks if is_sharded else 1
    least = tokens * size.recomputed
    if shards > 1:  # Any other learner halves its microbatch when memory runs out.
        least = max(least, (learner.pack_tokens or 1024) * size.activations)
    ideal = max(least, (learner.pack_tokens or _IDEAL_PACK_TOKENS) * size.activations)
    weights = size.weights // shards + size.optimizer
    return Footprint(_TORCH_RUNTIME, weights, least + LOGITS_BYTES, ideal + LOGITS_BYTES)


def _longest_episode(config: Config) -> int:
    """Returns the most tokens that the config lets an episode sample. Without a limit on turns, it counts one."""
    lengths = []
    for env in config.env:
        sampling = config.sampling_for(env)
        lengths.append(sampling.episode_tokens or sampling.max_tokens * (sampling.max_turns or 1))
    return max(lengths)


def _other_models_bytes(config: Config) -> int:
    """Returns what the judges and players that a worker loads take of a GPU."""
    language_models = set()
    classifiers = set()
    for env in config.env.values():
        if env.judge and env.judge.classifier and env.judge.device != "cpu":
            classifiers.add(env.judge.classifier)
        for other in (env.judge, *env.players.values()):
            if other and other.model and other.model != "base" and not other.url and other.device != "cpu":
                language_models.add(other.model)
    weights = [2 * layout_of(ModelFiles(name)).parameters for name in language_models]
    return sum(weights) + len(weights) * _EMBEDDED_SCRATCH + len(classifiers) * _CLASSIFIER_BYTES


def main(source: str, *overrides: str) -> None:
    """Prints what `measure` returns, or the user's error, as one line of JSON."""
    try:
        config = load_config(source, overrides)
        files = ModelFiles.from_config(config)
        config = with_start_lora(find_start(config, files), config, files)
        gpu_bytes, needs = measure(config, files, place(config, torch.cuda.device_count()))
        print(json.dumps({"gpu_bytes": gpu_bytes, "needs": asdict(needs)}))
    except UserError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
