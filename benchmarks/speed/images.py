"""Compares the `shapes` recipe's speed with that of another checkout, one after the other on the same cores.

python -m benchmarks.speed.images CHECKOUT STEPS [SETTING ...]
"""

import sys
import time
from pathlib import Path

from benchmarks.speed.runs import ROOT, measure, new_folder, processor


def main(before: Path, steps: int, settings: list[str]) -> None:
    print(processor())
    step_seconds = []
    whole_seconds = []
    for checkout in (before, ROOT):
        folder = new_folder()
        command = ["asyncrl", "train", "shapes", f"steps={steps}", *settings, f"run_dir={folder / 'run'}"]
        began = time.monotonic()
        run = measure(command, folder, checkout=checkout)
        whole_seconds.append(time.monotonic() - began)
        step_seconds.append(run.step_seconds(steps, skip=1))
        print(f"{checkout}: {whole_seconds[-1]:.0f} s, {step_seconds[-1]:.1f} s a step, {run.peak_gb:.2f} GB")
    print(f"The whole command is {whole_seconds[0] / whole_seconds[1]:.2f}× as fast.")
    print(f"The steps after the first are {step_seconds[0] / step_seconds[1]:.2f}× as fast.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), sys.argv[3:])
