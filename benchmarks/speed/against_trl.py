"""Compares asyncrl with TRL's `GRPOTrainer`, one after the other on the same cores.

python -m benchmarks.speed.against_trl quickstart
python -m benchmarks.speed.against_trl GSM8K.jsonl STEPS
"""

import math
import sys
from pathlib import Path
from statistics import median

from benchmarks.speed import workloads
from benchmarks.speed.runs import MeasuredRun, StopCondition, first_reaching, measure, measure_asyncrl, new_folder

GOAL = 0.6  # the reward to reach
NEVER_REACHED = {"step": None, "elapsed": math.inf}


def measure_trl(workload: str, *settings: str, until: StopCondition | None = None) -> MeasuredRun:
    folder = new_folder()
    return measure(["benchmarks.speed.trl_run", str(folder / "run"), workload, *settings], folder, until)


def print_run(name: str, run: MeasuredRun, steps: int) -> None:
    print(
        f"{name}, steps 1 to {steps}: {run.step_seconds(steps):.2f} s a step, "
        f"{run.mean('reply_tokens', steps):.1f} tokens a reply, {run.mean('no_signal', steps):.1f} groups without "
        f"signal, {run.peak_gb:.2f} GB, {run.start_up_seconds:.1f} s to start"
    )


def compare(trl_run: MeasuredRun, our_runs: list[MeasuredRun], steps: int) -> None:
    print_run("TRL", trl_run, steps)
    for run in our_runs:
        print_run("asyncrl", run, steps)
    for skip in (0, 1):
        ratio = trl_run.step_seconds(steps, skip) / median(run.step_seconds(steps, skip) for run in our_runs)
        print(f"Samples a second, steps {skip + 1} to {steps}: {ratio:.2f}× TRL's")
    print(f"Peak memory: {median(run.peak_gb for run in our_runs) / trl_run.peak_gb:.0%} of TRL's")


def quickstart() -> None:
    """Compares the time to reach a reward, with three seeds of asyncrl."""
    trl_run = measure_trl("quickstart", until=lambda lines: first_reaching(lines, GOAL))
    steps = len(trl_run.lines)

    def is_enough(lines: list[dict]) -> bool:
        return len(lines) >= steps and first_reaching(lines, GOAL) is not None

    our_runs = [measure_asyncrl(workloads.quickstart(seed).arguments, is_enough) for seed in range(3)]
    compare(trl_run, our_runs, steps)

    runs = [trl_run, *our_runs]
    reached = [first_reaching(run.lines, GOAL) or NEVER_REACHED for run in runs]
    training = [line["elapsed"] for line in reached]
    total = [seconds + run.start_up_seconds for seconds, run in zip(training, runs, strict=True)]
    rounded = ", ".join(f"{seconds:.0f}" for seconds in training)
    print(f"To {GOAL:.0%}, TRL first: steps {[line['step'] for line in reached]}, seconds [{rounded}]")
    print(f"{training[0] / median(training[1:]):.1f}× sooner, or {total[0] / median(total[1:]):.1f}× with start-up")


def gsm8k(file: Path, steps: int) -> None:
    """Compares a fixed number of steps. Both runs end there, so neither samples for a step that is not counted."""
    our_run = measure_asyncrl([*workloads.gsm8k(file).arguments, f"steps={steps}"])
    trl_run = measure_trl(str(file), f"max_steps={steps}")
    compare(trl_run, [our_run], steps)


if __name__ == "__main__":
    if sys.argv[1] == "quickstart":
        quickstart()
    else:
        gsm8k(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
