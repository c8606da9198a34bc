"""Runs a command on a damaged run folder, and judges whether it kept the promise."""

import asyncio
import io
import logging
import re
import shutil
import sys
import traceback
from contextlib import contextmanager, redirect_stdout
from fnmatch import fnmatch
from logging.handlers import BufferingHandler
from typing import NamedTuple

from asyncrl.runtime.errors import UserError, first_cause

SECONDS = 120
ADVICE = re.compile(r"\b(Restore|Run|Choose|Delete) ")
# A start writes these before it can find a fault, and loses nothing by that.
WRITTEN_BY_ANY_START = ("ledger.sqlite*", "status.json", "logs/*")

# These keep their bytes on the sound run, and the command's result covers their content. A redone step has new timings.
WRITTEN_ANEW = {
    "report": {"report.html"},
    "learner, finished": {"metrics.jsonl"},
    "stage, finished": {"metrics.jsonl"},
}


class Outcome(NamedTuple):
    verdict: str
    """It is "recovered", "warned" or "refused" if the promise was kept."""
    message: str = ""

    @property
    def keeps_promise(self):
        return self.verdict in ("recovered", "warned", "refused")


class DamagedRuns:
    """A finished run, which is put back in its place before each command."""

    def __init__(self, project, commands):
        self.project = project
        self.commands = commands
        self.sound = self.contents()
        self._expected = {}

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
