"""Whether the losses correct for stale samples: the quickstart for 60 steps, on-policy and at a forced lag of 8.

    python -m benchmarks.speed.correction

Neither kind of run overlaps its sampling and training, so two run at a time. Nothing here is timed.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from benchmarks.speed.runs import ours

LOSSES = {
    "cispo": ["loss.name=cispo"],
    "ppo": ["loss.name=ppo"],
    "decoupled_ppo": ["loss.name=decoupled_ppo"],
    "none": ["loss.name=cispo", "loss.clip_low_threshold=1", "loss.clip_high_threshold=1"],  # every weight is 1
}
CASES = [("cispo", lag, seed) for seed in range(3) for lag in (0, 8)] + [(loss, 8, 0) for loss in list(LOSSES)[1:]]


def accuracy(case: tuple[str, int, int]) -> float:
    loss, lag, seed = case
    settings = ["steps=60", "eval.every=0", f"max_lag={lag}", f"seed={seed}", *LOSSES[loss]]
    lines = ours(["arithmetic", *settings], variant="full_lag").lines
    print(
        f"{loss}, lag {lag}, seed {seed}: {lines[-1]['eval_reward']:.1%} held out; "
        f"training reward {mean(line['reward'] for line in lines[-10:]):.1%} in the last ten steps; "
        f"lag {mean(line['lag'] for line in lines[lag:]):.2f} once the window is full",
        flush=True,
    )
    return lines[-1]["eval_reward"]


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(CASES, pool.map(accuracy, CASES), strict=True))
    on_policy, stale = (mean(results["cispo", lag, seed] for seed in range(3)) for lag in (0, 8))
    print(f"cispo, the mean of three seeds: {on_policy:.1%} on-policy, {stale:.1%} at lag 8")
