"""Starting a Python that can reach nothing, and talking to it within limits."""

import json
import math
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from asyncrl.envs.graders.code import inside, seccomp
from asyncrl.runtime.errors import ProblemError, UserError

Command = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0)]
Megabytes = Annotated[int, Field(ge=64)]

MAX_OUTPUT_BYTES = 16 << 20
_SCRATCH_BYTES = 64 << 20
_INPUT_FILE = "/tmp/.input"
_START_SECONDS = 60
_INSIDE = Path(inside.__file__).read_text()
_FOR_A_COMMAND = ("PATH", "HOME", "XDG_RUNTIME_DIR", "DOCKER_HOST")
_ADVICE = 'Name another command in the option sandbox, or set sandbox = "none" to run the model\'s code unconfined.'


class TimedOut(Exception):
    pass


class TooMuchOutput(Exception):
    pass


class Session:
    """Neither side can block the other: what is sent is written while waiting for what comes."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._stdin, self._stdout, self._stderr = process, process.stdin, process.stdout, process.stderr
        for pipe in (self._stdin, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._unsent, self._received, self._is_last = bytearray(), bytearray(), False

    def send(self, data: bytes, is_last: bool = False) -> None:
        self._unsent += data
        self._is_last = is_last

    @property
    def so_far(self) -> bytes:
        return bytes(self._received)

    def wait_until_ready(self) -> None:
        """What fails here is never the answer."""
        try:
            line = self.line(time.monotonic() + _START_SECONDS)
        except TimedOut:
            raise UserError(f"the sandbox did not start within {_START_SECONDS} s.") from None
        if line.startswith(b"!"):
            raise ProblemError(line[1:].decode(errors="replace").strip())
        if line != b"ready\n":
            said = (self._stderr.read() or line).decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"the sandbox does not start ({said[:300] or 'it says nothing'}). {_ADVICE}")

    def line(self, deadline: float) -> bytes:
        """Empty once the process has closed its output."""
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            if not self._exchange(deadline):
                return b""
        line = bytes(self._received[: end + 1])
        del self._received[: end + 1]
        return line

    def finish(self, deadline: float) -> tuple[int, bytes]:
        """The exit status, and the rest of the output."""
        while self._exchange(deadline):
            pass
        try:
            return self._process.wait(max(0, deadline - time.monotonic())), bytes(self._received)
        except subprocess.TimeoutExpired:
            raise TimedOut from None

    def _exchange(self, deadline: float) -> bool:
        if self._is_last and not self._unsent:
            self._stdin.close()
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimedOut
        readable, writable, _ = select.select([self._stdout], [self._stdin] if self._unsent else [], [], seconds)
        if writable:
            try:
                del self._unsent[: os.write(self._stdin.fileno(), self._unsent)]
            except BrokenPipeError:
                self._unsent.clear()
        if readable:
            self._received += (data := os.read(self._stdout.fileno(), 1 << 20))
            if len(self._received) > MAX_OUTPUT_BYTES:
                raise TooMuchOutput
            return bool(data)
        return True


class Sandbox:
    """`command` is "bubblewrap", "none", or a command that runs the rest of its line in a sandbox."""

    def __init__(self, command: str, seconds: float, memory_mb: int, libraries: Sequence[str]) -> None:
        self.seconds, self._libraries = seconds, [os.path.realpath(folder) for folder in libraries]
        self._limits = {"RLIMIT_AS": memory_mb << 20, "RLIMIT_CPU": math.ceil(seconds) + 2, "RLIMIT_CORE": 0}
        self._limits |= {"RLIMIT_FSIZE": _SCRATCH_BYTES, "RLIMIT_NOFILE": 64}
        self._environment: dict[str, str] = {}
        self._is_bubblewrap, python = command == "bubblewrap", os.path.realpath(sys.executable)
        if self._is_bubblewrap:
            self._line = [*_bubblewrap(python, self._libraries), python]
            self._limits["RLIMIT_NPROC"] = 64  # threads, counted within the sandbox. It does not bind root.
        elif command == "none":
            self._line = [python]
        else:
            self._line, self._libraries = [*shlex.split(command), "python3"], list(libraries)
            self._environment = {name: os.environ[name] for name in _FOR_A_COMMAND if name in os.environ}

    @contextmanager
    def start(self, role: str, **orders: Any) -> Iterator[Session]:
        with ExitStack() as stack:
            line, passed = [*self._line, "-I", "-S", "-B", "-X", "utf8", "-c", _INSIDE], []
            if self._is_bubblewrap and (rules := seccomp.program()):
                passed = [os.memfd_create("seccomp")]
                stack.callback(os.close, passed[0])
                os.pwrite(passed[0], rules, 0)
                line[1:1] = ["--seccomp", str(passed[0])]
            folder = "/" if self._is_bubblewrap else stack.enter_context(tempfile.TemporaryDirectory())
            pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            try:
                process = subprocess.Popen(
                    line, bufsize=0, env=self._environment, cwd=folder, pass_fds=passed, start_new_session=True, **pipes
                )
            except OSError as error:
                raise UserError(f"cannot run {line[0]}: {error.strerror}. {_ADVICE}") from None
            stack.enter_context(process)
            stack.callback(_end, process)
            orders["input_file"] = _INPUT_FILE if _INPUT_FILE in line else None
            data = json.dumps({"role": role, "limits": self._limits, "libraries": self._libraries, **orders}).encode()
            session = Session(process)
            session.send(b"%10d%s" % (len(data), data))
            yield session


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _bubblewrap(python: str, libraries: Sequence[str]) -> list[str]:
    """It sees the system's libraries and Python's standard one, and no installed package."""
    if (program := shutil.which("bwrap")) is None:
        raise UserError(f"bubblewrap is not installed (on Debian: apt install bubblewrap). {_ADVICE}")
    line = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    folders = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", os.path.realpath(Path(sys.base_prefix, "lib"))]
    for path in dict.fromkeys([*folders, "/etc/ld.so.cache", python]):
        line += ["--ro-bind-try", path, path]
    packages = Path(sysconfig.get_path("stdlib"), "site-packages").resolve()
    for hidden in {packages, Path("/usr/lib/python3/dist-packages"), *Path(folders[-1]).glob("python3*/*-packages")}:
        line += ["--tmpfs", str(hidden), "--remount-ro", str(hidden)] * (hidden.is_dir() and not hidden.is_symlink())
    for device in ("/dev/null", "/dev/zero", "/dev/urandom"):
        line += ["--dev-bind", device, device]
    usage = subprocess.run([program, "--help"], capture_output=True, timeout=_START_SECONDS, check=False).stdout
    can_limit = b"--size" in usage
    line += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"] if can_limit else ["--dir", "/tmp"]
    line += ["--symlink", _INPUT_FILE, "/dev/stdin"] * can_limit
    for library in libraries:
        line += ["--ro-bind", library, library]
    return [*line, "--remount-ro", "/", "--chdir", "/tmp"]
