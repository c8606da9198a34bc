"""Divides the memory of a GPU that several processes share. It does no I/O.

Each process is held to its share, and the shares fit on the GPU together. So none depends on the order in which the
processes load, or on what the others hold when one restarts.
"""

import math
from dataclasses import dataclass, replace

from asyncrl.config.placement import Allotment, Placement
from asyncrl.runtime.errors import UserError

_USABLE = 0.98  # The rest of a GPU is left to its driver, and to the rounding of shares.


@dataclass(frozen=True)
class Footprint:
    """What one process takes of each of its GPUs, in bytes. Its share covers its weights and its working memory."""

    runtime: int
    """What it takes on top of its share, such as its CUDA context."""
    weights: int
    """What it holds whatever the work: the model, adapters and the optimizer's state."""
    least: int
    """The working memory without which it cannot run. That is activations for a learner, and cache for a worker."""
    ideal: int
    """The working memory beyond which it gains little."""


@dataclass(frozen=True)
class MemoryNeeds:
    """What a run's learner and each of its workers need."""

    learner: Footprint
    worker: Footprint
    sequence_tokens: int
    """The length of the sequences that the footprints allow for."""
    sequence_bytes: int
    """The cache that each running sequence takes."""
    engine_queues: bool
    """Whether the engine makes requests wait when its cache is full. One that does not would run out of memory."""

    def sequences_in(self, share_bytes: float) -> int:
        """Returns how many sequences of full length a worker can run at once in a share of this size."""
        return max(1, int(share_bytes - self.worker.weights) // self.sequence_bytes)


def share_memory(placement: Placement, gpu_bytes: int, needs: MemoryNeeds, max_sequences: int) -> Placement:
    """Gives a share to each process that is on a shared GPU and has none. The smallest such GPU has `gpu_bytes`.

    Raises `UserError` if the processes cannot fit.
    """
    learner_shares: dict[int, float] = {}
    worker_shares: dict[int, float] = {}
    for gpu in placement.shared_gpus:
        learner_shares[gpu], worker_shares[gpu] = _divide(placement, gpu, gpu_bytes, needs)

    workers = []
    for worker in placement.workers:
        allotment = _with_share(worker, worker_shares)
        if allotment.memory_fraction and not worker.memory_fraction and not needs.engine_queues:
            fitting = needs.sequences_in(allotment.memory_fraction * gpu_bytes)
            allotment = replace(allotment, max_sequences=fitting if fitting < max_sequences else None)
        workers.append(allotment)
    return Placement(_with_share(placement.learner, learner_shares), workers)


def overcommitment(placement: Placement, gpu_bytes: int, needs: MemoryNeeds) -> str | None:
    """Returns a warning if the shares of a GPU do not fit on it together, as happens only if the user set one."""
    for gpu in placement.shared_gpus:
        processes = [(placement.learner, needs.learner), *((worker, needs.worker) for worker in placement.workers)]
        taken = 0.0
        for allotment, footprint in processes:
            if gpu in allotment.gpus:
                taken += (allotment.memory_fraction or 0) * gpu_bytes + footprint.runtime
        if taken > gpu_bytes:
            return (
                f"The shares of GPU {gpu} and the processes' runtimes come to {_gb(taken)} of its {_gb(gpu_bytes)}, so "
                "it may run out of memory. Lower learner.memory_fraction or rollout.memory_fraction, or remove them."
            )
    return None


def _divide(placement: Placement, gpu: int, gpu_bytes: int, needs: MemoryNeeds) -> tuple[float, float]:
    """Returns the share of one GPU for the learner, and for each worker on it."""
    learners = [placement.learner] if gpu in placement.learner.gpus else []
    workers = [worker for worker in placement.workers if gpu in worker.gpus]
    least_bytes = len(learners) * _least_bytes(needs.learner) + len(workers) * _least_bytes(needs.worker)
    spare = _USABLE * gpu_bytes - least_bytes
    if spare < 0:
        raise UserError(_refusal(gpu, gpu_bytes, needs, bool(learners), len(workers)))

    learner_floor = needs.learner.weights + needs.learner.least
    worker_floor = needs.worker.weights + needs.worker.least
    if not learners:
        learner_extra = 0.0
    elif learners[0].memory_fraction:
        learner_extra = learners[0].memory_fraction * gpu_bytes - learner_floor
    elif workers[0].memory_fraction:
        workers_extra = len(workers) * (workers[0].memory_fraction * gpu_bytes - worker_floor)
        learner_extra = max(0, spare - workers_extra)
    else:
        learner_wish = max(0, needs.learner.ideal - needs.learner.least)
        workers_wish = len(workers) * max(0, needs.worker.ideal - needs.worker.least)
        learner_extra = _fair_part(spare, learner_wish, workers_wish)
    worker_extra = max(0, spare - learner_extra) / len(workers)
    return _fraction(learner_floor + learner_extra, gpu_bytes), _fraction(worker_floor + worker_extra, gpu_bytes)


def _fair_part(spare: float, wish: int, other_wish: int) -> float:
    """Returns one side's part of `spare`. Each side gets up to half, and also what the other does not wish for."""
    surplus = spare - wish - other_wish
    if surplus >= 0:
        return wish + surplus / 2
    return min(wish, max(spare / 2, spare - other_wish))


def _with_share(allotment: Allotment, shares: dict[int, float]) -> Allotment:
    """Returns the allotment with a share that fits all of its GPUs. A share that it already has is kept."""
    own_shares = [shares[gpu] for gpu in allotment.gpus if gpu in shares]
    if allotment.memory_fraction or not own_shares:
        return allotment
    return replace(allotment, memory_fraction=min(own_shares))


def _least_bytes(footprint: Footprint) -> int:
    return footprint.runtime + footprint.weights + footprint.least


def _fraction(share_bytes: float, gpu_bytes: int) -> float:
    """Rounds up, so that a share is never less than its process needs."""
    return math.ceil(1000 * share_bytes / gpu_bytes) / 1000


def _refusal(gpu: int, gpu_bytes: int, needs: MemoryNeeds, has_learner: bool, workers: int) -> str:
    worker_name = "a worker" if workers == 1 else f"each of {workers} workers"
    parts = [f"{worker_name} needs {_itemised(needs.worker, 'cache')}"]
    fixed_bytes = workers * (needs.worker.runtime + needs.worker.weights)
    if has_learner:
        parts.insert(0, f"the learner needs {_itemised(needs.learner, 'activations')}")
        fixed_bytes += needs.learner.runtime + needs.learner.weights

    remedies = []
    if workers > 1:
        remedies.append("lower rollout.workers")
    if fixed_bytes < _USABLE * gpu_bytes:
        remedies.append("lower sampling.max_tokens or lora.rank")
    remedies += ["choose a smaller model", "sample on another GPU (rollout.gpus or rollout.url)"]
    return (
        f"GPU {gpu} has {_gb(gpu_bytes)}, too little for sequences of {needs.sequence_tokens} tokens: "
        f"{', and '.join(parts)}. To make it fit, {', or '.join(remedies)}. "
        "To overrule this estimate, set both learner.memory_fraction and rollout.memory_fraction."
    )


def _itemised(footprint: Footprint, working_memory: str) -> str:
    return (
        f"{_gb(_least_bytes(footprint))} (weights and adapters {footprint.weights / 1e9:.1f}, "
        f"{working_memory} {footprint.least / 1e9:.1f}, runtime {footprint.runtime / 1e9:.1f})"
    )


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
