"""Problems that ask for Python code, which is run against their tests in a sandbox."""

import math

from asyncrl.envs.graders.code.running import proven_sandbox, run_tests
from asyncrl.envs.graders.code.sandbox import Command, Megabytes, Sandbox, Seconds
from asyncrl.envs.graders.code.tasks import Cases, code_in, task_of, task_prompt
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"format": 0.0, "timed_out": 0.0}
SECONDS = math.inf  # the sandbox has its own limit


def setup(
    sandbox: Command = "bubblewrap",
    time_limit: Seconds = 10.0,
    memory_mb: Megabytes = 1024,
    libraries: tuple[str, ...] = (),
) -> Sandbox:
    return proven_sandbox(sandbox, time_limit, memory_mb, tuple(libraries))


def prompt(problem: Row, tests_field: str | None = None) -> list[Message]:
    return task_prompt(problem, task_of(problem, tests_field))


def grade(
    completion: str, problem: Row, resource: Sandbox, tests_field: str | None = None, partial_credit: bool = False
) -> Metrics:
    task = task_of(problem, tests_field)
    code, is_fenced = code_in(completion, [] if isinstance(task, Cases) else task.wanted)
    verdict = run_tests(resource, code, task, partial_credit)
    correct = verdict.share if partial_credit else float(verdict.is_whole)
    return {"correct": correct, "format": is_fenced, "timed_out": verdict.timed_out}


KIND = grade
