"""Runs inputs through one target within the limits, and keeps the shortest input for each kind of fault."""

import re
import resource
import signal
import time
import traceback
from pathlib import Path
from types import FrameType, ModuleType

from benchmarks.fuzz.mutator import MAX_INPUT_BYTES, USUAL_INPUT_BYTES, Mutator


class TooSlow(BaseException):
    """An input has used up its CPU time. It is no `Exception`, so that a parser cannot catch it."""


class Campaign:
    """It limits the whole process, to `megabytes` more than the process has when the campaign starts."""

    def __init__(self, target: ModuleType, findings: Path, input_seconds: float, megabytes: int) -> None:
        self.inputs = 0
        self.faults: dict[str, bytes] = {}
        self._target = target
        self._name = target.__name__.rpartition(".")[2]
        self._findings = findings
        self._input_seconds = input_seconds
        for seed in target.SEEDS:  # Lazy imports happen here, outside the limits.
            target.check(seed)
        _limit_memory(megabytes)
        signal.signal(signal.SIGPROF, _raise_too_slow)
        self._started = time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._started

    def mutate(self, data: bytes, mutator: Mutator) -> bytes:
        if not data or len(data) > USUAL_INPUT_BYTES or mutator.chance(0.05):  # Long inputs would take all the time.
            data = mutator.random.choice(self._target.SEEDS)
        for _ in range(mutator.random.choice([1, 1, 2, 4])):
            if len(data) <= USUAL_INPUT_BYTES:
                data = self._target.mutate(data, mutator)
        return data[:MAX_INPUT_BYTES]

    def run(self, data: bytes) -> None:
        self.inputs += 1
        if not data:
            return
        try:
            signal.setitimer(signal.ITIMER_PROF, self._input_seconds)  # It counts CPU time, whatever else is running.
            try:
                self._target.check(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (Exception, TooSlow) as error:
            self._keep(data, error)

    def summary(self) -> str:
        return f"{self._name}: {self.inputs} inputs, {self.seconds:.0f} s of CPU, {len(self.faults)} faults"

    def _keep(self, data: bytes, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if Path(frame.filename).match("asyncrl/*/*.py")]
        frame = (ours or frames)[-1]
        kind = f"{self._name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.name.strip('<>')}"
        path = self._findings / kind
        if kind not in self.faults:
            print(f"{path}: line {frame.lineno}: {str(error)[:200]!r}", flush=True)
        if kind not in self.faults or len(data) < len(self.faults[kind]):
            self.faults[kind] = data
            self._findings.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _raise_too_slow(number: int, frame: FrameType | None) -> None:
    raise TooSlow


def _limit_memory(megabytes: int) -> None:
    """Makes a larger allocation raise `MemoryError`, even if its pages would never be touched."""
    [kilobytes] = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, ((int(kilobytes) << 10) + (megabytes << 20), hard_limit))
