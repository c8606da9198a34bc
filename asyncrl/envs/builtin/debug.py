"""A program with a fault, and tools to edit it and run its tests. The reward is whether they pass at the end."""

from asyncrl.data.rows import find_field, prompt_of
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.code.running import Verdict, in_turn, proven_sandbox, run_tests
from asyncrl.envs.graders.code.sandbox import Command, Megabytes, Sandbox, Seconds
from asyncrl.envs.graders.code.tasks import task_of
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

_TASK = "This program has a fault. Mend it with the tools, and reply without a tool call when its tests pass."


async def setup(
    sandbox: Command = "bubblewrap",
    time_limit: Seconds = 10.0,
    memory_mb: Megabytes = 1024,
    libraries: tuple[str, ...] = (),
) -> Sandbox:
    return await in_turn(lambda: proven_sandbox(sandbox, time_limit, memory_mb, libraries))


class Debugging(ChatEnv):
    def __init__(
        self,
        problem: Row,
        resource: Sandbox,
        code_field: str = "buggy_code",
        tests_field: str | None = None,
        hidden_tests_field: str | None = None,
        partial_credit: bool = False,
    ) -> None:
        super().__init__(problem)
        self.tools = self.write, self.replace, self.run_tests
        self._sandbox, self._partial_credit = resource, partial_credit
        self._code = self._faulty = find_field(problem, [code_field], "code_field")
        if not isinstance(self._code, str):
            raise ProblemError(f'"{code_field}" is not text.')
        self._shown = task_of(problem, tests_field)
        self._graded = [self._shown, *([task_of(problem, hidden_tests_field)] if hidden_tests_field else [])]

    async def start(self) -> list[Message]:
        *earlier, last = prompt_of(self.problem)
        return [*earlier, last | {"content": f"{last['content']}\n\n{_TASK}\n\n```python\n{self._code.rstrip()}\n```"}]

    async def write(self, code: str) -> str:
        """Replaces the whole program."""
        self._code = code
        return "Written."

    async def replace(self, old: str, new: str) -> str:
        """Replaces text that stands once in the program."""
        if (count := self._code.count(old)) != 1:
            raise ValueError(f"that text stands {count} times in the program, not once.")
        self._code = self._code.replace(old, new)
        return "Replaced."

    async def run_tests(self) -> str:
        """Runs the tests, and shows the first that fails."""
        verdict = await self._run(0)
        if verdict.is_whole:
            return f"All {verdict.tests} tests pass."
        return f"{verdict.passed} of {verdict.tests} tests pass.\n{verdict.failure}".rstrip()

    async def respond(self, reply: Reply) -> ChatStep:
        verdicts = [await self._run(number) for number in range(len(self._graded))]
        is_whole = all(verdict.is_whole for verdict in verdicts)
        if is_whole and self._code == self._faulty:
            raise ProblemError("its program passes the tests as it is, so doing nothing would be rewarded.")
        share = sum(verdict.share for verdict in verdicts) / len(verdicts) if self._partial_credit else is_whole
        return ChatStep(float(share), metrics={"correct": is_whole, "edited": self._code != self._faulty})

    async def _run(self, number: int) -> Verdict:
        code, task = self._code, self._graded[number]
        return await in_turn(lambda: run_tests(self._sandbox, code, task, to_the_end=True))


KIND = Debugging
