"""How `asyncrl train` divides a machine's GPUs between the learner and its workers. No I/O."""

from collections import Counter
from dataclasses import dataclass

from asyncrl.config.schema import Config
from asyncrl.runtime.errors import UserError

# Shares of a GPU's memory. SGLang's covers its weights and cache, and it needs some more on top.
_LEARNER_SHARE, _WORKERS_BESIDE_LEARNER, _WORKERS_ALONE = 0.5, 0.35, 0.8


@dataclass(frozen=True)
class Allotment:
    gpus: list[int]
    memory_fraction: float | None

    def overrides(self, table: str) -> list[str]:
        fraction = [f"{table}.memory_fraction={self.memory_fraction}"] if self.memory_fraction else []
        return [f"{table}.gpus={self.gpus}", *fraction] if self.gpus else []

    def __str__(self) -> str:
        share = f"{self.memory_fraction:.0%} of " if self.memory_fraction else ""
        return f"{share}GPU {'+'.join(map(str, self.gpus))}" if self.gpus else "no GPU"


@dataclass(frozen=True)
class Placement:
    learner: Allotment
    workers: list[Allotment]

    def __str__(self) -> str:
        return f"The learner has {self.learner}; the workers have {', '.join(map(str, self.workers)) or 'none'}."


def place(config: Config, gpu_count: int) -> Placement:
    learner, rollout = config.learner, config.rollout
    for key, gpus in (("learner.gpus", learner.gpus), ("rollout.gpus", rollout.gpus)):
        if gpus and max(gpus) >= gpu_count:
            raise UserError(f"{key} = {gpus}, but torch sees {gpu_count} GPUs here, numbered from 0.")
    every = list(range(gpu_count))
    unclaimed = [gpu for gpu in every if gpu not in rollout.gpus]
    learners = [] if learner.device == "cpu" else learner.gpus or [*unclaimed, *sorted(rollout.gpus)][: learner.ranks]
    if learners and len(learners) < learner.ranks:
        raise UserError(f"learner.ranks = {learner.ranks}, but torch sees {gpu_count} GPUs here. Lower it.")

    teams: list[list[int]] = [[]]
    if gpu_count and rollout.device != "cpu" and not rollout.attaches and rollout.workers != 0:
        width = 1 if rollout.engine == "torch" else rollout.sglang.tensor_parallel
        others = [gpu for gpu in every if gpu not in learners]
        pool = rollout.gpus or (others if len(others) >= width else every)
        teams = [pool[start : start + width] for start in range(0, len(pool) - width + 1, width)]
        if not teams:
            raise UserError(
                f"rollout.sglang.tensor_parallel = {width}, but the workers have {len(pool)} GPUs. Lower it."
            )
    count = len(teams) if rollout.workers is None else rollout.workers
    seated = [teams[number % len(teams)] for number in range(count)]
    sharing = Counter(gpu for team in seated for gpu in team)

    def share(team: list[int]) -> float | None:
        crowd = max((sharing[gpu] for gpu in team), default=1)
        if set(team) & set(learners):
            return round(_WORKERS_BESIDE_LEARNER / crowd, 3)
        return round(_WORKERS_ALONE / crowd, 3) if crowd > 1 else None

    learner_share = _LEARNER_SHARE if any(sharing[gpu] for gpu in learners) else None
    return Placement(
        Allotment(learners, learner.memory_fraction or learner_share),
        [Allotment(team, rollout.memory_fraction or share(team)) for team in seated],
    )
