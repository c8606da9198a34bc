"""Products that are too large for a small model to guess, with the tool `calculator`. The last number must be right."""

from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.envs.renderer import Reply
from asyncrl.envs.rows import prompt_of
from asyncrl.envs.tools.calculator import calculator
from asyncrl.errors import ProblemError
from asyncrl.types import Message, Row

_QUESTIONS = ("What is {} times {}?", "A crate holds {} nails. How many are in {} crates?", "Multiply {} by {}.")
_EXAMPLE: list[Message] = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "tool_calls": [{"name": "calculator", "arguments": {"expression": "12*34"}}]},
    {"role": "tool", "name": "calculator", "tool_call_id": "call00000", "content": "408"},
    {"role": "assistant", "content": "408"},
]


def problem(number: int) -> Row:
    a, b = divmod(number * 500_009 % 900**2, 900)  # a prime, so that no pair comes twice
    return {"question": _QUESTIONS[number % 3].format(a + 100, b + 100), "answer": (a + 100) * (b + 100)}


class Product(ChatEnv):
    tools = (calculator,)

    def __init__(self, problem: Row, example: bool = False) -> None:
        super().__init__(problem)
        self._example = example
        if type(problem.get("answer")) is not int:
            raise ProblemError(
                '"answer" is no whole number. For others, use kind = "math" with tools = ["calculator"].'
            )

    async def start(self) -> list[Message]:
        *earlier, question = prompt_of(self.problem)
        return [*earlier, *_EXAMPLE * self._example, question]

    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(float(last_number(reply.text) == self.problem["answer"]))


KIND = Product
