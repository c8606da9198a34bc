"""Problems that ask for Python code, which is run against their tests in a sandbox."""

import math
from typing import Annotated

from pydantic import Field, PositiveFloat

from asyncrl.envs.graders.code.running import run_asserts, run_cases
from asyncrl.envs.graders.code.sandbox import Sandbox
from asyncrl.envs.graders.code.tasks import Cases, code_in, task_of, task_prompt
from asyncrl.errors import UserError
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"format": 0.0, "timed_out": 0.0}
SECONDS = math.inf  # the sandbox has its own limit


def setup(
    sandbox: Annotated[str, Field(min_length=1)] = "bubblewrap",
    time_limit: PositiveFloat = 10.0,
    memory_mb: Annotated[int, Field(ge=64)] = 1024,
    libraries: tuple[str, ...] = (),
) -> Sandbox:
    """A sandbox that cannot run a right answer would score every answer 0."""
    made = Sandbox(sandbox, time_limit, memory_mb, libraries)
    if not run_cases(made, "print(int(input()) + 1)", Cases([("1", "2")]), False).is_whole:
        raise UserError("a trivial program fails in the sandbox. Check its command, time_limit and memory_mb.")
    return made


def prompt(problem: Row, tests_field: str | None = None) -> list[Message]:
    return task_prompt(problem, task_of(problem, tests_field))


def grade(
    completion: str, problem: Row, resource: Sandbox, tests_field: str | None = None, partial_credit: bool = False
) -> Metrics:
    task = task_of(problem, tests_field)
    if isinstance(task, Cases):
        code, is_fenced = code_in(completion, [])
        verdict = run_cases(resource, code, task, partial_credit)
    else:
        code, is_fenced = code_in(completion, task.wanted)
        verdict = run_asserts(resource, code, task, partial_credit)
    share = min(verdict.passed, verdict.tests - 1) / verdict.tests if partial_credit and verdict.tests else 0
    return {"correct": 1 if verdict.is_whole else share, "format": is_fenced, "timed_out": verdict.timed_out}


KIND = grade
