"""Compares asyncrl with TRL's `GRPOTrainer`, one after the other on the same cores.

python -m benchmarks.speed.against_trl quickstart
python -m benchmarks.speed.against_trl GSM8K.jsonl STEPS
python -m benchmarks.speed.against_trl settings

The last form times TRL alone, to check that the comparisons give it its fastest settings.
"""

import math
import sys
from pathlib import Path
from statistics import median

from benchmarks.speed import workloads
from benchmarks.speed.runs import (
    MeasuredRun,
    StopCondition,
    first_reaching,
    measure,
    measure_asyncrl,
    new_folder,
    processor,
)

GOAL = 0.6  # the reward to reach
NEVER_REACHED = {"step": None, "elapsed": math.inf}
SEARCH_STEPS = 3
OTHER_SETTINGS = ["per_device_train_batch_size=2", "per_device_train_batch_size=8", "cache_implementation=null"]
# TRL's `bf16` setting turns on autocast, which computes in bfloat16 whatever the dtype of the weights.
SETTINGS_BY_PRECISION = {
    "autocast": ['model_init_kwargs={"dtype": "float32"}', "bf16=true"],
    "bfloat16": ['model_init_kwargs={"dtype": "bfloat16"}', "bf16=false"],
    "float32": ['model_init_kwargs={"dtype": "float32"}', "bf16=false"],
}


def trl_precisions() -> list[str]:
    """Returns the precisions to try TRL in on this processor. The first has been the fastest."""
    return ["autocast", "bfloat16"] if "avx512_bf16" in processor() else ["float32"]


def measure_trl(workload: str, precision: str, *settings: str, until: StopCondition | None = None) -> MeasuredRun:
    folder = new_folder()
    command = ["benchmarks.speed.trl_run", str(folder / "run"), workload, *SETTINGS_BY_PRECISION[precision], *settings]
    return measure(command, folder, until)


def print_run(name: str, run: MeasuredRun, steps: int) -> None:
    print(
        f"{name}, steps 1 to {steps}: {run.step_seconds(steps):.2f} s a step, "
        f"{run.mean('reply_tokens', steps):.1f} tokens a reply, {run.mean('no_signal', steps):.1f} groups without "
        f"signal, {run.peak_gb:.2f} GB, {run.start_up_seconds:.1f} s to start"
    )


def compare(precision: str, trl_run: MeasuredRun, our_runs: list[MeasuredRun]) -> None:
    steps = len(trl_run.lines)
    print_run(f"TRL in {precision}", trl_run, steps)
    for run in our_runs:
        print_run("asyncrl", run, steps)
    for skip in (0, 1):
        ratio = trl_run.step_seconds(steps, skip) / median(run.step_seconds(steps, skip) for run in our_runs)
        print(f"Samples a second, steps {skip + 1} to {steps}: {ratio:.2f}× TRL's")
    print(f"Peak memory: {median(run.peak_gb for run in our_runs) / trl_run.peak_gb:.0%} of TRL's", flush=True)


def compare_time_to_goal(trl_run: MeasuredRun, our_runs: list[MeasuredRun]) -> None:
    runs = [trl_run, *our_runs]
    reached = [first_reaching(run.lines, GOAL) or NEVER_REACHED for run in runs]
    training = [line["elapsed"] for line in reached]
    total = [seconds + run.start_up_seconds for seconds, run in zip(training, runs, strict=True)]
    rounded = ", ".join(f"{seconds:.0f}" for seconds in training)
    print(f"To {GOAL:.0%}, TRL first: steps {[line['step'] for line in reached]}, seconds [{rounded}]")
    print(f"{training[0] / median(training[1:]):.1f}× sooner, or {total[0] / median(total[1:]):.1f}× with start-up")


def quickstart() -> None:
    """Compares the time to reach a reward, with three seeds of asyncrl."""
    trl_runs = {}
    for precision in trl_precisions():
        trl_runs[precision] = measure_trl("quickstart", precision, until=lambda lines: first_reaching(lines, GOAL))
    steps = max(len(run.lines) for run in trl_runs.values())

    def is_enough(lines: list[dict]) -> bool:
        return len(lines) >= steps and first_reaching(lines, GOAL) is not None

    our_runs = [measure_asyncrl(workloads.quickstart(seed).arguments, is_enough) for seed in range(3)]
    for precision, trl_run in trl_runs.items():
        compare(precision, trl_run, our_runs)
        compare_time_to_goal(trl_run, our_runs)


def gsm8k(file: Path, steps: int) -> None:
    """Compares a fixed number of steps. All runs end there, so none samples for a step that is not counted."""
    our_run = measure_asyncrl([*workloads.gsm8k(file).arguments, f"steps={steps}"])
    for precision in trl_precisions():
        compare(precision, measure_trl(str(file), precision, f"max_steps={steps}"), [our_run])


def search_settings() -> None:
    """Times TRL on the quickstart with one setting changed at a time.

    The unchanged settings run first and last, so that their two times show the noise.
    """
    precision = trl_precisions()[0]
    for settings in ([], *([setting] for setting in OTHER_SETTINGS), []):
        run = measure_trl("quickstart", precision, f"max_steps={SEARCH_STEPS}", *settings)
        print_run(f"TRL in {precision} with {settings or 'the settings of the comparisons'}", run, SEARCH_STEPS)


if __name__ == "__main__":
    print(processor())
    if sys.argv[1] == "quickstart":
        quickstart()
    elif sys.argv[1] == "settings":
        search_settings()
    else:
        gsm8k(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
