"""Checks whether the losses correct for stale samples: the quickstart for 60 steps, on-policy and at a forced lag of 8.

    python -m benchmarks.speed.correction

Neither kind of run overlaps its sampling and training, so two run at a time. Nothing here is timed.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean
from typing import NamedTuple

from benchmarks.speed.runs import measure_asyncrl

LOSSES = {
    "cispo": ["loss.name=cispo"],
    "ppo": ["loss.name=ppo"],
    "decoupled_ppo": ["loss.name=decoupled_ppo"],
    "none": ["loss.name=cispo", "loss.clip_low_threshold=1", "loss.clip_high_threshold=1"],  # every weight is 1
}
LAG = 8
SEEDS = range(3)


class Case(NamedTuple):
    loss: str
    lag: int
    seed: int


def held_out_accuracy(case: Case) -> float:
    settings = ["steps=60", "eval.every=0", f"max_lag={case.lag}", f"seed={case.seed}", *LOSSES[case.loss]]
    lines = measure_asyncrl(["arithmetic", *settings], variant="full_lag").lines
    print(
        f"{case.loss}, lag {case.lag}, seed {case.seed}: {lines[-1]['eval_reward']:.1%} held out; "
        f"training reward {mean(line['reward'] for line in lines[-10:]):.1%} in the last ten steps; "
        f"lag {mean(line['lag'] for line in lines[case.lag :]):.2f} once the window is full",
        flush=True,
    )
    return lines[-1]["eval_reward"]


def main() -> None:
    cases = [Case("cispo", lag, seed) for seed in SEEDS for lag in (0, LAG)]
    cases += [Case(loss, LAG, 0) for loss in LOSSES if loss != "cispo"]
    with ThreadPoolExecutor(2) as pool:
        accuracy = dict(zip(cases, pool.map(held_out_accuracy, cases), strict=True))
    on_policy = mean(accuracy[Case("cispo", 0, seed)] for seed in SEEDS)
    stale = mean(accuracy[Case("cispo", LAG, seed)] for seed in SEEDS)
    print(f"cispo, the mean of three seeds: {on_policy:.1%} on-policy, {stale:.1%} at lag {LAG}")


if __name__ == "__main__":
    main()
