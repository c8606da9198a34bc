"""One answer against its task's tests."""

import ast
import time
from dataclasses import dataclass

from asyncrl.envs.graders.code.sandbox import Sandbox, TimedOut, TooMuchOutput
from asyncrl.envs.graders.code.tasks import Asserts, Cases, sources
from asyncrl.errors import ProblemError


@dataclass
class Verdict:
    tests: int
    passed: int = 0
    is_whole: bool = False
    timed_out: bool = False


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
                break
        if status == 0 and _lines(output.decode(errors="replace")) == _lines(expected):
            verdict.passed += 1
            has_printed |= bool(expected.strip())
        elif not to_the_end:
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
                verdict.passed += line == b"+\n"
                has_failed |= line == b"-\n"
                verdict.is_whole = line == b".\n" and not has_failed
        except (TimedOut, TooMuchOutput) as error:
            verdict.timed_out = isinstance(error, TimedOut)
    return verdict


def _counted(source: str) -> tuple[str, int]:
    """Each statement that asserts something, at the top or in check(), becomes a test that can fail alone."""
    tree, count = ast.parse(source), 0
    checks = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    for body in (tree.body, *(check.body for check in checks)):
        for place, statement in enumerate(body):
            asserts = [node.test for node in ast.walk(statement) if isinstance(node, ast.Assert)]
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if not is_definition and not all(isinstance(test, ast.Constant) for test in asserts):
                body[place] = ast.With([ast.withitem(ast.Name("__test__()"))], [statement], lineno=0)
                count += 1
    return ast.unparse(tree), count


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
