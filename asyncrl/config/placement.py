"""Decides how `asyncrl train` divides a machine's GPUs between the learner and its workers. It does no I/O.

shares.py then divides the memory of any GPU that they share.
"""

from collections import Counter
from dataclasses import dataclass

from asyncrl.config.schema import Config
from asyncrl.runtime.errors import UserError


@dataclass(frozen=True)
class Allotment:
    """The GPUs of one process, and its share of their memory if that is limited."""

    gpus: list[int]
    memory_fraction: float | None
    max_sequences: int | None = None
    """Set for a worker whose share cannot hold `rollout.max_sequences`, and whose engine would not notice."""

    def overrides(self, table: str) -> list[str]:
        """Returns the `key=value` overrides that put a process on these GPUs. `table` is "learner" or "rollout"."""
        if not self.gpus:
            return []
        overrides = [f"{table}.gpus={self.gpus}"]
        if self.memory_fraction:
            overrides.append(f"{table}.memory_fraction={self.memory_fraction}")
        if self.max_sequences:
            overrides.append(f"{table}.max_sequences={self.max_sequences}")
        return overrides

    def __str__(self) -> str:
        if not self.gpus:
            return "no GPU"
        share = f"{self.memory_fraction:.0%} of " if self.memory_fraction else ""
        numbers = "+".join(map(str, self.gpus))
        limit = f" for {self.max_sequences} sequences at once" if self.max_sequences else ""
        return f"{share}GPU {numbers}{limit}"


@dataclass(frozen=True)
class Placement:
    """The GPUs of the learner and of each worker that `train` starts."""

    learner: Allotment
    workers: list[Allotment]

    @property
    def shared_gpus(self) -> list[int]:
        """The GPUs that more than one process is on."""
        processes_on = Counter(gpu for allotment in (self.learner, *self.workers) for gpu in allotment.gpus)
        return sorted(gpu for gpu, processes in processes_on.items() if processes > 1)

    @property
    def lacks_shares(self) -> bool:
        """Whether a process on a shared GPU has no share of its memory yet."""
        shared = set(self.shared_gpus)
        allotments = (self.learner, *self.workers)
        return any(shared & set(allotment.gpus) and not allotment.memory_fraction for allotment in allotments)

    def __str__(self) -> str:
        return f"The learner has {self.learner}; the workers have {', '.join(map(str, self.workers)) or 'none'}."


def place(config: Config, gpu_count: int) -> Placement:
    """Divides `gpu_count` GPUs among the processes. They have only the memory shares that the config sets."""
    rollout = config.rollout
    for key, gpus in (("learner.gpus", config.learner.gpus), ("rollout.gpus", rollout.gpus)):
        if gpus and max(gpus) >= gpu_count:
            raise UserError(f"{key} = {gpus}, but torch sees {gpu_count} GPUs here, numbered from 0.")

    learner_gpus = _learner_gpus(config, gpu_count)
    gpu_sets = _worker_gpu_sets(config, gpu_count, learner_gpus)
    worker_count = len(gpu_sets) if rollout.workers is None else rollout.workers
    gpus_by_worker = [gpu_sets[number % len(gpu_sets)] for number in range(worker_count)]
    workers = [Allotment(gpus, rollout.memory_fraction) for gpus in gpus_by_worker]
    return Placement(Allotment(learner_gpus, config.learner.memory_fraction), workers)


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
