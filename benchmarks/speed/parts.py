"""What overlap, tree packing and skipping each contribute to the quickstart's first steps.

python -m benchmarks.speed.parts STEPS
"""

import sys

from benchmarks.speed import workloads
from benchmarks.speed.runs import ours

if __name__ == "__main__":
    steps, arguments, whole = int(sys.argv[1]), workloads.quickstart().arguments, None
    for name, settings, variant in (
        ("Everything", [], None),
        ("No overlap", ["max_lag=0"], None),
        ("No skipping", [], "no_skipping"),
        ("No tree packing", [], "no_packing"),
    ):
        run = ours([*arguments, *settings], lambda lines: len(lines) >= steps, variant)
        whole = whole or run.pace(steps)
        print(
            f"{name}: {run.pace(steps):.2f} s a step, {run.pace(steps) / whole:.2f}× as long; "
            f"{run.mean('computed_tokens', steps):.0f} tokens computed a step by the learner"
        )
