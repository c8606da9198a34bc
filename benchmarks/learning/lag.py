"""Measures what stale samples cost: the quickstart on-policy, and with each group held back until it is old.

    python -m benchmarks.learning.lag FOLDER LAG SEEDS [METHOD ...]

A run at a lag is paired with the on-policy run of the same seed, which has the same problems and initial weights.
"""

import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.learning.runs import on_each_core, train, with_interval

ON_POLICY = "on-policy"
# At a lag of 32, the run takes four times the steps at a quarter of the rate.
SETTINGS_BY_LAG = {8: [], 32: ["steps=160", "optimizer.learning_rate=7.5e-5"]}


class Method(NamedTuple):
    settings: list[str]
    variant: str = "full_lag"  # one of benchmarks/speed/variants.py


METHODS = {
    "mask": Method(["trust_region.m2_threshold=0.04"]),
    "no-trust-region": Method(["trust_region.m2_threshold=0"]),
    "ess-rate": Method(["trust_region.m2_threshold=0.04"], variant="full_lag_with_ess_rate"),
    **{loss: Method([f"loss.name={loss}"]) for loss in ("ppo", "importance_sampling", "gspo", "dro")},
}
DEFAULT_METHODS = ["mask", "no-trust-region"]


class Case(NamedTuple):
    lag: int
    method: str
    seed: int


def held_out_accuracy(folder: Path, case: Case) -> float:
    method = Method([]) if case.method == ON_POLICY else METHODS[case.method]
    max_lag = 0 if case.method == ON_POLICY else case.lag
    settings = ["arithmetic", "eval.every=0", f"seed={case.seed}", *SETTINGS_BY_LAG[case.lag], f"max_lag={max_lag}"]
    run = folder / f"{case.lag}-{case.method}-{case.seed}"
    lines = train(run, [*settings, *method.settings], variant=method.variant)
    lag = fmean(line["lag"] for line in lines[case.lag + 1 :])
    masked = fmean(line["masked_share"] or 0 for line in lines[1:])
    accuracy = lines[-1]["eval_reward"]
    print(f"{case.method}, seed {case.seed}: {accuracy:.1%} at a lag of {lag:.1f}; {masked:.1%} masked", flush=True)
    return accuracy


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    lag = int(sys.argv[2])
    seeds = range(int(sys.argv[3]))
    methods = sys.argv[4:] or DEFAULT_METHODS
    cases = [Case(lag, method, seed) for seed in seeds for method in (ON_POLICY, *methods)]
    accuracy = on_each_core(lambda case: held_out_accuracy(folder, case), cases)

    on_policy = [accuracy[Case(lag, ON_POLICY, seed)] for seed in seeds]
    print(f"On-policy: {with_interval(on_policy)}")
    for method in methods:
        stale = [accuracy[Case(lag, method, seed)] for seed in seeds]
        differences = [ours - theirs for ours, theirs in zip(stale, on_policy, strict=True)]
        print(f"Lag {lag}, {method}: {with_interval(stale)}; against on-policy {with_interval(differences)}")


if __name__ == "__main__":
    main()
