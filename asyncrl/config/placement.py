"""Decides how `asyncrl train` divides a machine's GPUs between the learner and its workers. It does no I/O."""

from collections import Counter
from dataclasses import dataclass

from asyncrl.config.schema import Config
from asyncrl.runtime.errors import UserError

# These are shares of a GPU's memory. They add up to less than 1, because SGLang's share covers only its weights and
# its KV cache, and it needs some more on top.
_LEARNER_SHARE = 0.5
_WORKERS_SHARE_BESIDE_LEARNER = 0.35
_WORKERS_SHARE_ALONE = 0.8


@dataclass(frozen=True)
class Allotment:
    """The GPUs of one process, and its share of their memory if that is limited."""

    gpus: list[int]
    memory_fraction: float | None

    def overrides(self, table: str) -> list[str]:
        """Returns the `key=value` overrides that put a process on these GPUs. `table` is "learner" or "rollout"."""
        if not self.gpus:
            return []
        overrides = [f"{table}.gpus={self.gpus}"]
        if self.memory_fraction:
            overrides.append(f"{table}.memory_fraction={self.memory_fraction}")
        return overrides

    def __str__(self) -> str:
        if not self.gpus:
            return "no GPU"
        share = f"{self.memory_fraction:.0%} of " if self.memory_fraction else ""
        numbers = "+".join(map(str, self.gpus))
        return f"{share}GPU {numbers}"


@dataclass(frozen=True)
class Placement:
    """The GPUs of the learner and of each worker that `train` starts."""

    learner: Allotment
    workers: list[Allotment]

    def __str__(self) -> str:
        return f"The learner has {self.learner}; the workers have {', '.join(map(str, self.workers)) or 'none'}."


def place(config: Config, gpu_count: int) -> Placement:
    """Divides `gpu_count` GPUs among the processes. GPUs and memory fractions that the config sets are kept."""
    rollout = config.rollout
    for key, gpus in (("learner.gpus", config.learner.gpus), ("rollout.gpus", rollout.gpus)):
        if gpus and max(gpus) >= gpu_count:
            raise UserError(f"{key} = {gpus}, but torch sees {gpu_count} GPUs here, numbered from 0.")

    learner_gpus = _learner_gpus(config, gpu_count)
    gpu_sets = _worker_gpu_sets(config, gpu_count, learner_gpus)
    worker_count = len(gpu_sets) if rollout.workers is None else rollout.workers
    gpus_by_worker = [gpu_sets[number % len(gpu_sets)] for number in range(worker_count)]
    workers_on_gpu = Counter(gpu for gpus in gpus_by_worker for gpu in gpus)

    workers = []
    for gpus in gpus_by_worker:
        share = _worker_share(gpus, workers_on_gpu, learner_gpus)
        workers.append(Allotment(gpus, rollout.memory_fraction or share))
    learner_share = _LEARNER_SHARE if any(workers_on_gpu[gpu] for gpu in learner_gpus) else None
    return Placement(Allotment(learner_gpus, config.learner.memory_fraction or learner_share), workers)


def _learner_gpus(config: Config, gpu_count: int) -> list[int]:
    """Returns a GPU for each rank, and prefers those that the workers have not asked for."""
    learner = config.learner
    if learner.device == "cpu":
        return []
    unclaimed = [gpu for gpu in range(gpu_count) if gpu not in config.rollout.gpus]
    candidates = [*unclaimed, *sorted(config.rollout.gpus)]
    gpus = learner.gpus or candidates[: learner.ranks]
    if gpus and len(gpus) < learner.ranks:
        raise UserError(f"learner.ranks = {learner.ranks}, but torch sees {gpu_count} GPUs here. Lower it.")
    return gpus


def _worker_gpu_sets(config: Config, gpu_count: int, learner_gpus: list[int]) -> list[list[int]]:
    """Returns the sets of GPUs that one engine can run on, or a single empty set if the workers use no GPU."""
    rollout = config.rollout
    if not gpu_count or rollout.device == "cpu" or rollout.attaches or rollout.workers == 0:
        return [[]]
    size = 1 if rollout.engine == "torch" else rollout.sglang.tensor_parallel
    all_gpus = list(range(gpu_count))
    free_gpus = [gpu for gpu in all_gpus if gpu not in learner_gpus]
    pool = rollout.gpus or (free_gpus if len(free_gpus) >= size else all_gpus)
    if len(pool) < size:
        raise UserError(f"rollout.sglang.tensor_parallel = {size}, but the workers have {len(pool)} GPUs. Lower it.")
    return [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)]


def _worker_share(gpus: list[int], workers_on_gpu: Counter[int], learner_gpus: list[int]) -> float | None:
    """Returns a worker's share of its GPUs' memory, or None if it has them to itself."""
    sharers = max((workers_on_gpu[gpu] for gpu in gpus), default=1)
    if set(gpus) & set(learner_gpus):
        return round(_WORKERS_SHARE_BESIDE_LEARNER / sharers, 3)
    if sharers > 1:
        return round(_WORKERS_SHARE_ALONE / sharers, 3)
    return None
