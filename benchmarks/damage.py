"""Damages each file of a finished run in turn, and checks what every command that reads a run then does.

python -m benchmarks.damage [SEED] [FILES]

A command must give the result that it gives on the sound run, or name the damaged file: in a warning, or in an error
that says what to do. It must not crash, hang, or lose a sound file. FILES is a pattern, such as "best/*".
"""

import asyncio
import io
import logging
import random
import re
import shutil
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from fnmatch import fnmatch
from logging.handlers import BufferingHandler
from typing import NamedTuple

from asyncrl.cli.control import control_folder, make_command
from asyncrl.runtime.errors import UserError, first_cause
from benchmarks.harness.readers import Readers
from benchmarks.harness.runs import new_project

FAULTS = ["half", "empty", "garbled", "missing"]
GARBLED_BYTES = 64
STEPS = 6
BEST_STEP = 3  # It has no checkpoint at the end, so best/ is the only place with its weights.
SECONDS = 120
SETTINGS = ["dtype=float32", "eval.every=1", "learner.checkpoint_every=1", "keep.checkpoints=2", "keep.every=2"]
# Every change of a reply changes its reward, and a file named "bonus" decides which evaluation is the best.
REWARD = """
import pathlib, zlib

def reward(completion, problem):
    has_bonus = problem["n"] < 0 and pathlib.Path(__file__).with_name("bonus").exists()
    return zlib.crc32(completion.encode()) / 2**32 + has_bonus
"""
ADVICE = re.compile(r"\b(Restore|Run|Choose|Delete) ")
# A start writes these before it can find a fault, and loses nothing by that.
WRITTEN_BY_ANY_START = ("ledger.sqlite*", "status.json", "logs/*")

# These keep their bytes on the sound run, and the command's result covers their content. A redone step has new timings.
WRITTEN_ANEW = {"report": {"report.html"}, "learner, finished": {"metrics.jsonl"}}


class Outcome(NamedTuple):
    verdict: str
    """It is "recovered", "warned" or "refused" if the promise was kept."""
    message: str = ""

    @property
    def keeps_promise(self):
        return self.verdict in ("recovered", "warned", "refused")


class DamagedRuns:
    """A finished run, which is put back in its place before each command."""

    def __init__(self, project):
        self.project = project
        self.sound = {}
        self._settings = [*SETTINGS, project.with_eval, f"adapter={project.folder / 'first'}"]
        self.commands = {}
        self._expected = {}

    async def make(self):
        """Trains the run. It has a start adapter, evaluations, four checkpoints, a live change, a log and a report."""
        project = self.project
        project.write_code(REWARD)
        bonus = project.folder / "bonus"
        with redirect_stdout(io.StringIO()):
            await project.train("steps=1", "dtype=float32")
            (project.run / "adapter").rename(project.folder / "first")
            shutil.rmtree(project.run)
            await project.train(*self._settings, f"steps={BEST_STEP - 1}")
            bonus.touch()
            await project.train(*self._settings, f"steps={BEST_STEP}")
            bonus.unlink()
            async with project.learner(*self._settings, f"steps={STEPS}") as learner:
                await control_folder(project.run, make_command(["set", "optimizer.learning_rate=0.005"]), SECONDS)
                learner.add_worker()
                await learner.finished
        (project.run / "logs").mkdir()
        (project.run / "logs" / "worker-0.log").write_text("A worker's output.\n")
        self.commands = Readers(project, self._settings, STEPS).by_name()
        await self.commands["report"]()
        self.sound = self.contents()

    def contents(self):
        run = self.project.run
        return {str(file.relative_to(run)): file.read_bytes() for file in sorted(run.rglob("*")) if file.is_file()}

    def put_back(self, changes):
        """Writes the sound run with `changes`, which give a file's name other bytes, or None to leave it out."""
        shutil.rmtree(self.project.run)
        for name, data in (self.sound | changes).items():
            file = self.project.run / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if data is not None:
                file.write_bytes(data)

    async def judge(self, command, name, data):
        """Runs a command on the run whose file `name` has these bytes, and returns how that ended."""
        expected, replaced = await self._on_sound_run(command)
        self.put_back({name: data})
        try:
            with _warnings() as records:
                result = await self._run(command)
        except Exception as error:
            cause = first_cause(error)
            if not isinstance(cause, UserError):
                verdict = "hung" if isinstance(cause, TimeoutError) else "crashed"
                return Outcome(verdict, "".join(traceback.format_exception(cause)[-3:]))
            replaced = set()
            is_clear = _is_named(name, str(cause)) and ADVICE.search(str(cause))
            outcome = Outcome("refused" if is_clear else "unclear", str(cause))
        else:
            warnings = [record.getMessage() for record in records if _is_named(name, record.getMessage())]
            if result == expected:
                outcome = Outcome("recovered")
            elif warnings:
                outcome = Outcome("warned", warnings[0])
            else:
                outcome = Outcome("wrong", "Its result differs from the sound run's, and nothing says so.")
        if lost := self._lost_files() - replaced - {name}:
            return Outcome("lost", ", ".join(sorted(lost)))
        return outcome

    async def _on_sound_run(self, command):
        """Returns a command's result on the sound run, and the files that it is meant to replace."""
        if command not in self._expected:
            self.put_back({})
            result = await self._run(command)
            self._expected[command] = (result, self._lost_files() | WRITTEN_ANEW.get(command, set()))
        return self._expected[command]

    async def _run(self, command):
        with redirect_stdout(io.StringIO()):
            async with asyncio.timeout(SECONDS):
                return await self.commands[command]()

    def _lost_files(self):
        """Returns the sound run's files whose bytes are now nowhere in the folder, not even in set-aside/."""
        kept = set(self.contents().values())
        lost = {name for name, data in self.sound.items() if data and data not in kept}
        return {name for name in lost if not any(fnmatch(name, pattern) for pattern in WRITTEN_BY_ANY_START)}


def damaged(data, fault, rng):
    """Returns a file's bytes after a fault, or None if it is missing. Garbling leaves a safetensors header intact."""
    if fault == "missing":
        return None
    if fault == "garbled":
        return garbled(data, len(data) * 3 // 4, rng)
    return data[: len(data) // 2] if fault == "half" else b""


def garbled(data, start, rng):
    return data[:start] + rng.randbytes(GARBLED_BYTES) + data[start + GARBLED_BYTES :]


def ledger_faults(ledger, rng):
    """Yields the ledger with each page garbled in turn: at its header, and at its end, where SQLite puts the rows."""
    page_size = int.from_bytes(ledger[16:18], "big")
    for start in range(0, len(ledger), page_size):
        page = start // page_size + 1
        yield f"head of page {page}", garbled(ledger, start, rng)
        yield f"end of page {page}", garbled(ledger, start + page_size - GARBLED_BYTES, rng)


def _is_named(name, message):
    """A checkpoint's name has its checksum, so one that is missing can be named only by its folder."""
    return ("checkpoints" if name.startswith("checkpoints/") else name) in message


@contextmanager
def _warnings():
    handler = BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("asyncrl")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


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
            for fault, content in ledger_faults(data, rng):
                yield name, fault, content, ["learner", "status", "rollouts", "report", "export", "rollback 2"]


async def damage_every_file(project, seed, files):
    """Prints a line for each file and fault, and each broken promise in full. Returns the count of each verdict."""
    runs = DamagedRuns(project)
    await runs.make()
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


def main(seed: str = "0", files: str = "*") -> None:
    project = new_project("damage")
    began = time.monotonic()
    verdicts = asyncio.run(damage_every_file(project, int(seed), files))
    print(f"{verdicts.total()} cases: {dict(verdicts)}. It took {time.monotonic() - began:.0f} s.")
    assert all(Outcome(verdict).keeps_promise for verdict in verdicts)


if __name__ == "__main__":
    main(*sys.argv[1:])
