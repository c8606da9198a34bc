"""Problems whose answer is a label, or one of a few choices."""

from collections.abc import Sequence

from asyncrl.data.rows import ANSWER_FIELDS, find_field, prompt_of
from asyncrl.envs.graders.answer_spans import has_marked_answer
from asyncrl.envs.graders.labels import extract_label, normalize_label
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Metrics, Row

WEIGHTS = {"format": 0.0, "timed_out": 0.0}
TIMEOUT_SECONDS = 5.0


def prompt(problem: Row, answer_field: str | None = None, choices: tuple[str, ...] = ()) -> list[Message]:
    """Returns the row's prompt. Raises if the row has no answer that a reply could give."""
    _gold_labels(problem, answer_field, choices)
    return prompt_of(problem)


def grade(completion: str, problem: Row, answer_field: str | None = None, choices: tuple[str, ...] = ()) -> Metrics:
    """Returns whether the reply's label is right, and whether the reply marks that label or has nothing else."""
    golds = _gold_labels(problem, answer_field, choices)
    label = extract_label(completion, choices, golds)
    known_labels = golds | {normalize_label(choice) for choice in choices}
    is_bare_label = normalize_label(completion) in known_labels
    is_well_formed = label is not None and (is_bare_label or has_marked_answer(completion))
    return {"correct": float(label in golds), "format": float(is_well_formed), "timed_out": 0.0}


def _gold_labels(problem: Row, answer_field: str | None, choices: Sequence[str]) -> set[str]:
    """Returns the normalised labels, any of which is right.

    An integer answer is an index into the choices, as in most classification data sets, unless a choice is a number.
    """
    answer = find_field(problem, [answer_field] if answer_field else ANSWER_FIELDS, "answer_field")
    choice_labels = [normalize_label(choice) for choice in choices]
    has_numeric_choice = any(label.isdigit() for label in choice_labels)
    values = answer if isinstance(answer, list) else [answer]
    golds = set()
    for value in values:
        label = normalize_label(str(value)) if isinstance(value, str | int | float) else ""
        if not label:
            raise ProblemError(f"the answer is {answer!r:.60}. Give a label, or a list of those that are right.")
        if not choices or label in choice_labels:
            golds.add(label)
        elif isinstance(value, int) and 0 <= value < len(choices) and not has_numeric_choice:
            golds.add(choice_labels[value])
        else:
            raise ProblemError(f"the answer {value!r:.60} is not one of the choices ({', '.join(choices)}).")
    if not golds:
        raise ProblemError("the answer is empty.")
    return golds


KIND = grade
