"""Problems that each have one right answer: a number or an expression."""

from decimal import Decimal

from asyncrl.data.cells import MISSING
from asyncrl.data.rows import ANSWER_FIELDS, find_field, prompt_of
from asyncrl.envs.graders.maths import gold_answer, is_correct, is_marked
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"format": 0.0, "timed_out": 0.0}
SECONDS = 5.0
_LONGEST_GOLD = 400


def setup() -> None:
    """The parser is slow to start, which must not count against an answer."""
    is_correct(r"\boxed{\frac{\sqrt{8}}{2} + (x+1)^2}", r"\sqrt2 + x^2 + 2x + 1")


def prompt(problem: Row, answer_field: str | None = None) -> list[Message]:
    _gold(problem, answer_field)
    return prompt_of(problem)


def grade(completion: str, problem: Row, answer_field: str | None = None) -> Metrics:
    try:
        question = prompt_of(problem)[-1]["content"]
    except ProblemError:  # a row that is only graded needs none
        question = ""
    correct = is_correct(completion, _gold(problem, answer_field), question)
    return {"correct": correct, "format": is_marked(completion), "timed_out": 0}


def _gold(problem: Row, field: str | None) -> str:
    answer = find_field(problem, [field] if field else ANSWER_FIELDS, "answer_field")
    if isinstance(answer, bool) or not isinstance(answer, str | int | float) or MISSING.fullmatch(str(answer)):
        raise ProblemError(f"the answer is {answer!r:.60}. Give it as text or a number.")
    if not (gold := gold_answer(answer) if isinstance(answer, str) else f"{Decimal(str(answer)):f}"):
        raise ProblemError("the answer is empty.")
    if len(gold) > _LONGEST_GOLD:
        raise ProblemError(r'the solution marks no final answer. End it with "#### ANSWER", or use \boxed{}.')
    return gold


KIND = grade
