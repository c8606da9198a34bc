"""Measures what overlap, tree packing and skipping each contribute to the quickstart's first steps.

python -m benchmarks.speed.parts STEPS
"""

import sys

from benchmarks.speed import workloads
from benchmarks.speed.runs import measure_asyncrl

CASES = {  # the settings, and the variant; the first is the baseline
    "Everything": ([], ""),
    "No overlap": (["max_lag=0"], ""),
    "No skipping": ([], "no_skipping"),
    "No tree packing": ([], "no_packing"),
}


def main(steps: int) -> None:
    arguments = workloads.quickstart().arguments
    baseline = None
    for name, (settings, variant) in CASES.items():
        run = measure_asyncrl([*arguments, *settings], lambda lines: len(lines) >= steps, variant)
        seconds = run.step_seconds(steps)
        baseline = baseline or seconds
        print(
            f"{name}: {seconds:.2f} s a step, {seconds / baseline:.2f}× as long; "
            f"{run.mean('computed_tokens', steps):.0f} tokens computed a step by the learner"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
