"""Damages each file of a finished run in turn, and checks what every command that reads a run then does.

python -m benchmarks.damage [SEED] [FILES] [KIND ...]

A command must give the result that it gives on the sound run, or name the damaged file: in a warning, or in an error
that says what to do. It must not crash, hang, or lose a sound file. FILES is a pattern, such as "best/*". A KIND is
"rl" or a stage, and by default there is a run of each.
"""

import asyncio
import random
import sys
import time
from collections import Counter
from fnmatch import fnmatch

from benchmarks.damage.faults import FAULTS, damaged, ledger_faults
from benchmarks.damage.judging import Outcome
from benchmarks.damage.sound_runs import KINDS, finished_run
from benchmarks.harness.runs import new_project

LEDGER_READERS = ["learner", "stage", "status", "rollouts", "report", "export", "rollback 2"]


def _cases(runs, seed, files):
    """Yields each file, fault and damaged content, with the commands to run on it."""
    rng = random.Random(seed)
    in_process = [command for command in runs.commands if command != "train"]
    for name, data in runs.sound.items():
        if not fnmatch(name, files):
            continue
        # `train` starts a `learner`, so it adds nothing on a file that only the learner reads.
        is_read_by_launcher = name.endswith((".key", ".log", ".sqlite", "status.json"))
        for fault in FAULTS:
            yield name, fault, damaged(data, fault, rng), runs.commands if is_read_by_launcher else in_process
        if name == "ledger.sqlite":
            readers = [command for command in LEDGER_READERS if command in runs.commands]
            for fault, content in ledger_faults(data, rng):
                yield name, fault, content, readers


async def damage_every_file(kind, seed, files):
    """Prints a line for each file and fault, and each broken promise in full. Returns the count of each verdict."""
    runs = await finished_run(new_project(f"damage-{kind}"), kind)
    total = Counter()
    for name, fault, data, commands in _cases(runs, seed, files):
        outcomes = {command: await runs.judge(command, name, data) for command in commands}
        verdicts = Counter(outcome.verdict for outcome in outcomes.values())
        total += verdicts
        print(f"{name}, {fault}: {dict(verdicts)}", flush=True)
        for command, outcome in outcomes.items():
            if not outcome.keeps_promise:
                print(f"    {command}: {outcome.verdict}. {outcome.message}", flush=True)
    return total


def main(seed: str = "0", files: str = "*", *kinds: str) -> None:
    total = Counter()
    for kind in kinds or KINDS:
        began = time.monotonic()
        verdicts = asyncio.run(damage_every_file(kind, int(seed), files))
        print(f"{kind}, {verdicts.total()} cases: {dict(verdicts)}. It took {time.monotonic() - began:.0f} s.")
        total += verdicts
    assert all(Outcome(verdict).keeps_promise for verdict in total)


if __name__ == "__main__":
    main(*sys.argv[1:])
