"""One of reasoning-gym's generated data sets, with its own scorer. The library runs only in a sandbox."""

import atexit
import importlib.util
import json
import os
import re
import select
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from asyncrl.data.prompts import prompt_of
from asyncrl.envs.graders import reasoning_gym_server
from asyncrl.envs.system_sandbox import sandbox_command
from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import ProblemError, UserError, suggestion
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"correct": 1.0, "format": 0.0, "scorer_failed": 0.0}
_RESPONSE_SECONDS = 120.0
_INSTRUCTION = "Put your final answer between <answer> and </answer>."
_TAGGED_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# A fixed hash seed makes a problem the same in every process.
_VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "HOME": "/tmp", "LANG": "C.UTF-8"}


def validate() -> None:
    if not importlib.util.find_spec("reasoning_gym"):
        raise UserError("this kind needs reasoning-gym. Run: pip install 'asyncrl[reasoning-gym]'")


def problem(number: int, dataset: str, args: dict[str, Any] | None = None) -> Row:
    entry = _ask(dataset, args, {"number": number})
    return {"question": entry["question"], "answer": entry["answer"], "number": number}


def prompt(problem: Row) -> list[Message]:
    if "number" not in problem:
        raise ProblemError('the kind "reasoning_gym" makes its own problems. Remove data and eval_data.')
    *earlier, question = prompt_of(problem)
    return [*earlier, question | {"content": f"{question['content'].rstrip()}\n\n{_INSTRUCTION}"}]


def grade(completion: str, problem: Row, dataset: str, args: dict[str, Any] | None = None) -> Metrics:
    """Scores the last answer between tags, or the whole reply if it has none."""
    tagged = _TAGGED_ANSWER.findall(completion)
    answer = tagged[-1] if tagged else completion
    result = _ask(dataset, args, {"number": problem["number"], "answer": answer.strip()})
    if result["question"] != problem["question"]:
        raise ProblemError("reasoning-gym generates another question here. Give every machine the same version.")
    score = result["score"]
    has_failed = score is None or not 0 <= score <= 1
    return {"correct": 0.0 if has_failed else score, "format": float(bool(tagged)), "scorer_failed": float(has_failed)}


def _ask(dataset: str, args: dict[str, Any] | None, request: dict[str, Any]) -> Any:
    return _server(dataset, json.dumps(args or {}), os.getpid()).ask(request)


class _Server:
    """The sandboxed process for one data set. It is started again if it has ended."""

    def __init__(self, dataset: str, settings: str) -> None:
        self._dataset = dataset
        self._settings = settings
        self._lock = threading.Lock()
        self._process: ChildProcess | None = None
        self._mistake = ""  # It is kept, because each start takes seconds and would only find it again.
        atexit.register(self._stop)

    def ask(self, request: dict[str, Any]) -> Any:
        with self._lock:
            if not self._mistake and (self._process is None or self._process.returncode is not None):
                self._start()
            if self._mistake:
                raise UserError(self._mistake)
            assert self._process and self._process.stdin
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            response = self._read()
        if "error" in response:
            raise ProblemError(f"reasoning-gym cannot generate it: {response['error']}")
        return response

    def _start(self) -> None:
        self._stop()
        mounts = ["--tmpfs", "/tmp"]
        library = importlib.util.find_spec("reasoning_gym")
        assert library and library.origin
        packages = str(Path(library.origin).parents[1])
        for folder in dict.fromkeys([sys.base_prefix, packages]):
            mounts += ["--ro-bind", folder, folder]
        source = Path(reasoning_gym_server.__file__).read_text()
        python = [os.path.realpath(sys.executable), "-S", "-c", source, self._dataset, self._settings]
        self._process = ChildProcess(
            [*sandbox_command(mounts=mounts), *python],
            env=_VARIABLES | {"PYTHONPATH": packages},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            guarded=True,  # If only bubblewrap were killed as it starts, its child would wait for it for ever.
        )
        greeting = self._read()
        if "datasets" in greeting:
            advice = suggestion(self._dataset, greeting["datasets"])
            self._mistake = f'reasoning-gym has no data set "{self._dataset}". {advice}'
        elif "error" in greeting:
            self._mistake = f'reasoning-gym cannot make "{self._dataset}" with these args: {greeting["error"]}'

    def _read(self) -> Any:
        assert self._process and self._process.stdout
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        if not poll.poll(1000 * _RESPONSE_SECONDS):
            self._stop()
            raise UserError(f"reasoning-gym gave no problem within {_RESPONSE_SECONDS:g} s. Make its args easier.")
        line = self._process.stdout.readline()
        if not line:
            self._stop()
            raise UserError("reasoning-gym's sandbox has ended. Check that bubblewrap can run on this machine.")
        return json.loads(line)

    def _stop(self) -> None:
        if self._process is None:
            return
        assert self._process.stdin and self._process.stdout
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()
        self._process = None


@cache
def _server(dataset: str, settings: str, pid: int) -> _Server:
    """`pid` keeps a forked grader from sharing its parent's server."""
    return _Server(dataset, settings)


KIND = grade
