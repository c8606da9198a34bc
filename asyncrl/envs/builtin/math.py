"""Problems from a file, each with one right answer."""

from decimal import Decimal

from asyncrl.envs.answers import gold_answer, is_correct
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.renderer import Reply
from asyncrl.envs.rows import find_field
from asyncrl.errors import ProblemError
from asyncrl.types import Row


class Math(ChatEnv):
    def __init__(self, problem: Row, answer_field: str = "answer") -> None:
        super().__init__(problem)
        answer = find_field(problem, [answer_field], "answer_field")
        if isinstance(answer, bool) or not isinstance(answer, str | int | float):
            raise ProblemError(f'"{answer_field}" is {answer!r:.60}. Give the answer as text or a number.')
        self._gold = gold_answer(answer) if isinstance(answer, str) else f"{Decimal(str(answer)):f}"
        if not self._gold:
            raise ProblemError(f'"{answer_field}" is empty.')

    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(float(is_correct(reply.text, self._gold)))


KIND = Math
