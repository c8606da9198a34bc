"""asyncrl beside TRL's `GRPOTrainer`, one after the other on the same cores.

python -m benchmarks.speed.against_trl quickstart
python -m benchmarks.speed.against_trl GSM8K.jsonl STEPS
"""

import sys
from pathlib import Path
from statistics import median

from benchmarks.speed import workloads
from benchmarks.speed.runs import Run, measure, new_folder, ours, reaching

GOAL = 0.6


def trl(name: str, until, *settings: str) -> Run:
    folder = new_folder()
    return measure(["benchmarks.speed.trl_run", str(folder / "run"), name, *settings], folder, until)


def compare(theirs: Run, runs: list[Run], steps: int) -> None:
    for name, run in [("TRL", theirs), *(("asyncrl", run) for run in runs)]:
        print(
            f"{name}, steps 1 to {steps}: {run.pace(steps):.2f} s a step, {run.mean('reply_tokens', steps):.1f} tokens "
            f"a reply, {run.mean('no_signal', steps):.1f} groups without signal, {run.peak_gb:.2f} GB, "
            f"{run.start_up:.1f} s to start"
        )
    for skip in (0, 1):
        ratio = theirs.pace(steps, skip) / median(run.pace(steps, skip) for run in runs)
        print(f"Samples a second, steps {skip + 1} to {steps}: {ratio:.2f}× TRL's")
    print(f"Peak memory: {median(run.peak_gb for run in runs) / theirs.peak_gb:.0%} of TRL's")


def quickstart() -> None:
    theirs = trl("quickstart", lambda lines: reaching(lines, GOAL))
    steps = len(theirs.lines)
    runs = [
        ours(workloads.quickstart(seed).arguments, lambda lines: len(lines) >= steps and reaching(lines, GOAL))
        for seed in range(3)
    ]
    compare(theirs, runs, steps)
    reached = [reaching(run.lines, GOAL) or {"step": None, "elapsed": float("inf")} for run in (theirs, *runs)]
    training = [line["elapsed"] for line in reached]
    whole = [seconds + run.start_up for seconds, run in zip(training, (theirs, *runs), strict=True)]
    print(f"To {GOAL:.0%}, TRL first: steps {[line['step'] for line in reached]}, seconds {list(map(round, training))}")
    print(f"{training[0] / median(training[1:]):.1f}× sooner, or {whole[0] / median(whole[1:]):.1f}× with start-up")


def gsm8k(file: Path, steps: int) -> None:
    """Both end after so many steps, so that neither samples for a step that is not counted."""
    run = ours([*workloads.gsm8k(file).arguments, f"steps={steps}"])
    compare(trl(str(file), lambda lines: False, f"max_steps={steps}"), [run], steps)


if __name__ == "__main__":
    quickstart() if sys.argv[1] == "quickstart" else gsm8k(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
