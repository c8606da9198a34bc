"""Problems whose answer is a label, or one of a few choices."""

from collections.abc import Sequence

from asyncrl.data.rows import ANSWER_FIELDS, find_field, prompt_of
from asyncrl.envs.graders.labels import given_label, normal
from asyncrl.envs.graders.marks import announcements, boxes
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"format": 0.0, "timed_out": 0.0}
SECONDS = 5.0


def prompt(problem: Row, answer_field: str | None = None, choices: tuple[str, ...] = ()) -> list[Message]:
    _golds(problem, answer_field, choices)
    return prompt_of(problem)


def grade(completion: str, problem: Row, answer_field: str | None = None, choices: tuple[str, ...] = ()) -> Metrics:
    golds = _golds(problem, answer_field, choices)
    label = given_label(completion, choices, golds)
    is_formed = boxes(completion) or announcements(completion) or normal(completion) in {*golds, *map(normal, choices)}
    return {"correct": label in golds, "format": label is not None and bool(is_formed), "timed_out": 0}


def _golds(problem: Row, field: str | None, choices: Sequence[str]) -> set[str]:
    """Any of which is right. A number that is not itself a choice counts them from 0, as data sets of labels do."""
    answer = find_field(problem, [field] if field else ANSWER_FIELDS, "answer_field")
    known, golds = [normal(choice) for choice in choices], set()
    for each in answer if isinstance(answer, list) else [answer]:
        if not isinstance(each, str | int | float) or not (gold := normal(str(each))):
            raise ProblemError(f"the answer is {answer!r:.60}. Give a label, or a list of those that are right.")
        if choices and gold not in known:
            if not (isinstance(each, int) and 0 <= each < len(choices)) or any(map(str.isdigit, known)):
                raise ProblemError(f"the answer {each!r:.60} is not one of the choices ({', '.join(choices)}).")
            gold = known[each]
        golds.add(gold)
    if not golds:
        raise ProblemError("the answer is empty.")
    return golds


KIND = grade
