"""Runs the CUDA tests, the whole loop and the timings on one GPU, within a time limit and with no network."""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import ROOT, wheels
from benchmarks.gpu.runner import Part, Result, run_parts, summarize

WHEEL_FOLDER = ROOT / ".gpu-wheels"
CLEANUP_SECONDS = 15  # This much of the limit is kept for stopping the last part and deleting the model.
BUILD_MODEL = "model"
PART_NAMES = ("loop", "trainer", "baseline", "sampling", "learning", "tests")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("size", nargs="?", default="1b", choices=["1b", "8b", "tiny"], help="tiny also runs on a CPU")
    parser.add_argument(
        "peak_tflops", nargs="?", default=989, type=float, help="the GPU's peak in dense bfloat16 (default: an H100's)"
    )
    parser.add_argument("--seconds", default=1500, type=float, help="the time limit of the whole command")
    parser.add_argument("--only", nargs="+", default=PART_NAMES, choices=PART_NAMES, help="the parts to run")
    parser.add_argument(
        "--gather-wheels",
        metavar="PYTHON_VERSION",
        help=f"only download into {WHEEL_FOLDER.name}/ what a machine with this Python, such as 3.12, may lack",
    )
    return parser.parse_args()


def device_test_files() -> list[str]:
    """Returns the test files that may use the `device` fixture, which runs a test on CUDA too."""
    takes_device = re.compile(r"def \w+\([^)]*\bdevice\b")
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if takes_device.search(file.read_text("utf-8"))]


def plan_parts(size: str, peak_tflops: float, scratch: Path) -> list[Part]:
    def module(name: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", name, *map(str, arguments)]

    model = scratch / "model"
    test_options = ["-v", "--tb=short", "--no-header", "--disable-warnings", "--continue-on-collection-errors"]
    test_options += ["-m", "not sglang", f"--numprocesses={max(1, len(os.sched_getaffinity(0)) // 2)}"]
    test_options += ["-k", "cpu or cuda" if size == "tiny" else "cuda", f"--basetemp={scratch / 'tests'}"]

    def timing(trainer: str) -> list[str]:
        return module("benchmarks.gpu.timing", model, scratch, size, trainer, peak_tflops)

    return [
        Part(BUILD_MODEL, module("benchmarks.gpu.random_model", model, size), weight=2),
        # It compiles the learner's kernels, which later parts find in torch's cache.
        Part("loop", module("benchmarks.gpu.whole_loop", model, scratch / "loop"), weight=4, needs=BUILD_MODEL),
        Part("trainer", timing("asyncrl"), weight=3, needs=BUILD_MODEL),
        # It compares itself with the results that the part before it has left.
        Part("baseline", timing("baseline"), weight=4, needs=BUILD_MODEL),
        Part("sampling", module("benchmarks.gpu.sampling", model), weight=2, needs=BUILD_MODEL),
        Part("learning", module("benchmarks.gpu.learning", scratch / "learning"), weight=4),
        Part("tests", module("pytest", *test_options, *device_test_files()), weight=6),
    ]


def provide_packages(site: Path) -> Result:
    """Unpacks the gathered wheels that this machine needs into `site`, and reports what is still missing."""
    started = time.monotonic()
    try:
        unpacked, missing = wheels.unpack_needed(wheels.project_requirements(), WHEEL_FOLDER, site)
    except Exception as error:  # such as a damaged wheel; the parts that do not need it can still run
        return Result("packages", "failed", time.monotonic() - started, f"{error!r}. Gather the wheels again.")
    if missing:
        python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
        advice = (
            f"This machine lacks {', '.join(missing)}. Install them, or run `python -m benchmarks.gpu --gather-wheels "
            f"{python_version}` where there is a network and copy {WHEEL_FOLDER.name}/ here with the checkout. "
            f"That gathers all but {', '.join(sorted(wheels.PREINSTALLED))}."
        )
        return Result("packages", "failed", time.monotonic() - started, advice)
    return Result("packages", "passed", time.monotonic() - started, f"Wheels used: {', '.join(unpacked) or 'none'}.")


def main() -> int:
    started = time.monotonic()
    arguments = parse_arguments()
    if arguments.gather_wheels:
        wheels.gather(wheels.project_requirements(), arguments.gather_wheels, WHEEL_FOLDER)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running part is then stopped on the way out.
    deadline = started + arguments.seconds - CLEANUP_SECONDS
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        site = Path(scratch, "site")
        packages = provide_packages(site)
        print(packages, flush=True)
        search_path = [str(ROOT), str(site), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path)), "HF_HUB_OFFLINE": "1"}
        parts = plan_parts(arguments.size, arguments.peak_tflops, Path(scratch))
        parts = [part for part in parts if part.name in (BUILD_MODEL, *arguments.only)]
        results = run_parts(parts, deadline, ROOT, environment)
        return summarize([packages, *results])


if __name__ == "__main__":
    sys.exit(main())
