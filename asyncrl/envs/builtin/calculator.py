"""Products that are too large for a small model to guess, with the tool `calculator`. The last number must be right."""

from typing import Annotated

from pydantic import Field

from asyncrl.data.rows import prompt_of, whole_number
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.envs.tools.calculator import calculator
from asyncrl.rendering.renderer import Reply
from asyncrl.types import Message, Row

_QUESTIONS = ("What is {} times {}?", "A crate holds {} nails. How many are in {} crates?", "Multiply {} by {}.")
_EXAMPLES = ((12, 34), (250, 7), (61, 803), (45, 19))


def problem(number: int) -> Row:
    a, b = divmod(number * 500_009 % 900**2, 900)  # a prime, so that no pair comes twice
    return {"question": _QUESTIONS[number % 3].format(a + 100, b + 100), "answer": (a + 100) * (b + 100)}


def _worked(number: int) -> list[Message]:
    a, b = _EXAMPLES[number]
    return [
        {"role": "user", "content": _QUESTIONS[number % 3].format(a, b)},
        {"role": "assistant", "tool_calls": [{"name": "calculator", "arguments": {"expression": f"{a}*{b}"}}]},
        {"role": "tool", "name": "calculator", "content": str(a * b)},
        {"role": "assistant", "content": str(a * b)},
    ]


class Product(ChatEnv):
    tools = (calculator,)

    def __init__(self, problem: Row, examples: Annotated[int, Field(ge=0, le=len(_EXAMPLES))] = 0) -> None:
        super().__init__(problem)
        self._examples = [message for number in range(examples) for message in _worked(number)]
        self._answer = whole_number(problem, "answer")

    async def start(self) -> list[Message]:
        *earlier, question = prompt_of(self.problem)
        return [*earlier, *self._examples, question]

    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(float(last_number(reply.text) == self._answer))


KIND = Product
