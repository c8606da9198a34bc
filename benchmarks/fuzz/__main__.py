"""Fuzzes one target, or all of them in turn. It exits with 1 if it found a fault, and saves the input of each.

python -m benchmarks.fuzz [TARGET] --seconds 90 --seed 1    follows coverage, with atheris
python -m benchmarks.fuzz [TARGET] --runs 2000 --seed 1     tries the same inputs every time, without coverage
python -m benchmarks.fuzz TARGET --replay FILE              shows the traceback for a saved input
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

from benchmarks.fuzz import TARGETS
from benchmarks.fuzz.campaign import Campaign
from benchmarks.fuzz.mutator import MAX_INPUT_BYTES, Mutator


def main() -> int:
    options = parse_options()
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # Arrow's own pool reserves a gigabyte at a time.
    if options.replay:
        load(options.target).check(options.replay.read_bytes())
        return 0
    if options.runs:
        return max([run_seeded(name, options) for name in ([options.target] if options.target else TARGETS)])
    if options.target:
        return run_guided(options)
    # libFuzzer can run only once in a process.
    commands = [[sys.executable, "-m", "benchmarks.fuzz", name, *sys.argv[1:]] for name in TARGETS]
    statuses = [subprocess.call(command) for command in commands]
    return int(any(statuses))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=90, help="CPU time for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, help="a fixed number of inputs for each target, in place of --seconds")
    parser.add_argument("--input-seconds", type=float, default=2, help="the CPU time that one input may take")
    parser.add_argument("--megabytes", type=int, default=1024, help="the memory that a target may add")
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir()) / "asyncrl-fuzz")
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    if options.replay and not options.target:
        parser.error("--replay needs a target.")
    return options


def load(name: str) -> ModuleType:
    return import_module(f"benchmarks.fuzz.targets.{name}")


def run_seeded(name: str, options: argparse.Namespace) -> int:
    target = load(name)
    memory_limits = resource.getrlimit(resource.RLIMIT_DATA)
    campaign = Campaign(target, options.findings, options.input_seconds, options.megabytes)
    mutator = Mutator(options.seed)
    for _ in range(options.runs):
        campaign.run(campaign.mutate(mutator.random.choice(target.SEEDS), mutator))
    resource.setrlimit(resource.RLIMIT_DATA, memory_limits)  # The next target's imports must not count.
    print(campaign.summary(), flush=True)
    return int(bool(campaign.faults))


def run_guided(options: argparse.Namespace) -> int:
    import atheris

    scratch = tempfile.mkdtemp()
    tempfile.tempdir = scratch  # The target's own temporary files go there too.
    with atheris.instrument_imports(include=["asyncrl"], enable_loader_override=False):
        target = load(options.target)
    campaign = Campaign(target, options.findings, options.input_seconds, options.megabytes)

    def run(data: bytes) -> None:
        campaign.run(data)
        if campaign.seconds >= options.seconds:
            print(campaign.summary(), flush=True)
            shutil.rmtree(scratch)
            os._exit(int(bool(campaign.faults)))  # libFuzzer reports an ordinary exit as a crash.

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        return campaign.mutate(data, Mutator(seed, atheris.Mutate))[:max_size]

    options.findings.mkdir(parents=True, exist_ok=True)
    flags = [f"-seed={options.seed}", f"-max_len={MAX_INPUT_BYTES}", "-len_control=0", "-verbosity=0"]
    # libFuzzer's own limit ends native code that never returns to Python, and saves its input.
    flags += ["-timeout=120", "-rss_limit_mb=0", f"-artifact_prefix={options.findings}/{options.target}-"]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *flags], run, custom_mutator=mutate)
        atheris.Fuzz()
    return int(bool(campaign.faults))


if __name__ == "__main__":
    sys.exit(main())
