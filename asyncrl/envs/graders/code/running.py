"""Running one answer: against its task's tests, or for what it prints."""

import ast
import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from asyncrl.envs.graders.code.sandbox import Sandbox, TimedOut, TooMuchOutput
from asyncrl.envs.graders.code.tasks import Asserts, Cases, sources
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.process import cores

T = TypeVar("T")

_CORES = cores()
_threads, _submitted = ThreadPoolExecutor(_CORES, "sandbox"), set[Future[Any]]()


@dataclass
class Verdict:
    tests: int
    passed: int = 0
    is_whole: bool = False
    timed_out: bool = False
    failure: str = ""  # the first, in words

    @property
    def share(self) -> float:
        """Only an answer that is whole has all of it."""
        return 1.0 if self.is_whole else max(0, min(self.passed, self.tests - 1)) / max(1, self.tests)


async def in_turn(run: Callable[[], T]) -> T:
    """From the event loop. No more run at once than there are cores, so that each has its whole time limit."""
    _submitted.add(future := _threads.submit(run))
    future.add_done_callback(_submitted.discard)
    return await asyncio.wrap_future(future)


def are_sandboxes_full() -> bool:
    return len(_submitted) >= _CORES


@cache
def proven_sandbox(command: str, seconds: float, memory_mb: int, libraries: tuple[str, ...]) -> Sandbox:
    """A sandbox that cannot run a right answer would score every answer 0."""
    sandbox = Sandbox(command, seconds, memory_mb, libraries)
    if not run_cases(sandbox, "print(int(input()) + 1)", Cases([("1", "2")]), False).is_whole:
        raise UserError("a trivial program fails in the sandbox. Check its command, time_limit and memory_mb.")
    return sandbox


def run_script(sandbox: Sandbox, code: str) -> str:
    """What it prints, with the value of its last expression or its error."""
    with sandbox.start("script", sources=[code]) as session:
        session.wait_until_ready()
        session.send(b"", is_last=True)
        try:
            status, output = session.finish(time.monotonic() + sandbox.seconds)
        except (TimedOut, TooMuchOutput) as error:
            return f"{session.so_far.decode(errors='replace')}\n{_stopped(error, sandbox)}".lstrip()
    return output.decode(errors="replace") + f"\nIt ended with status {status}." * (status != 0)


def run_tests(sandbox: Sandbox, code: str, task: Asserts | Cases, to_the_end: bool) -> Verdict:
    if isinstance(task, Cases):
        return run_cases(sandbox, code, task, to_the_end)
    return run_asserts(sandbox, code, task, to_the_end)


def run_cases(sandbox: Sandbox, code: str, task: Cases, to_the_end: bool) -> Verdict:
    """Each in a sandbox of its own. After one that runs out of time, the rest count as failed."""
    verdict, has_printed = Verdict(len(task.cases)), False
    for given, expected in task.cases:
        with sandbox.start("program", sources=[code]) as session:
            session.wait_until_ready()
            session.send(given.encode() + b"\n" * (not given.endswith("\n")), is_last=True)
            try:
                status, output = session.finish(time.monotonic() + sandbox.seconds)
            except (TimedOut, TooMuchOutput) as error:
                verdict.timed_out = isinstance(error, TimedOut)
                verdict.failure = verdict.failure or f"On the input {given!r:.200}: {_stopped(error, sandbox)}"
                break
        printed = output.decode(errors="replace")
        if status == 0 and _lines(printed) == _lines(expected):
            verdict.passed += 1
            has_printed |= bool(expected.strip())
            continue
        outcome = f"ends with status {status}" if status else f"prints {printed!r:.200}, not {expected!r:.200}"
        verdict.failure = verdict.failure or f"On the input {given!r:.200} it {outcome}."
        if not to_the_end:
            break
    verdict.passed *= has_printed
    verdict.is_whole = verdict.passed == verdict.tests
    return verdict


def run_asserts(sandbox: Sandbox, code: str, task: Asserts, to_the_end: bool) -> Verdict:
    tests, count = _counted(task.tests)
    verdict, has_failed = Verdict(count), False
    with (
        sandbox.start("answer", sources=sources(code, task)) as answer,
        sandbox.start("judge", given=f"{task.given}\n{task.imports}", tests=tests, wanted=task.wanted) as judge,
    ):
        judge.wait_until_ready()
        answer.wait_until_ready()
        deadline = time.monotonic() + sandbox.seconds
        try:
            while (line := judge.line(deadline)) and (to_the_end or not has_failed):
                if line.startswith(b"?"):
                    answer.send(line[1:])
                    judge.send(answer.line(deadline) or b"\n")
                elif line.startswith(b"!"):
                    raise ProblemError(f"the tests cannot be run: {line[1:].decode(errors='replace').strip()}.")
                elif line.startswith(b"#"):
                    verdict.failure = verdict.failure or json.loads(line[1:])
                verdict.passed += line == b"+\n"
                has_failed |= line == b"-\n"
                verdict.is_whole = line == b".\n" and not has_failed
        except (TimedOut, TooMuchOutput) as error:
            verdict.timed_out = isinstance(error, TimedOut)
            verdict.failure = verdict.failure or _stopped(error, sandbox)
    return verdict


def _stopped(error: Exception, sandbox: Sandbox) -> str:
    return f"It was stopped after {sandbox.seconds:g} s." if isinstance(error, TimedOut) else "It printed too much."


def _counted(source: str) -> tuple[str, int]:
    """Each statement that asserts something, at the top or in check(), becomes a test that can fail alone."""
    tree, count = ast.parse(source), 0
    checks = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    for body in (tree.body, *(check.body for check in checks)):
        for place, statement in enumerate(body):
            asserts = [node.test for node in ast.walk(statement) if isinstance(node, ast.Assert)]
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if not is_definition and not all(isinstance(test, ast.Constant) for test in asserts):
                test = ast.Name(f"__test__({ast.unparse(statement)[:500]!r})")
                body[place] = ast.With([ast.withitem(test)], [statement], lineno=0)
                count += 1
    return ast.unparse(tree), count


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
