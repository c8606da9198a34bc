"""Rewrites rows that nest their prompt or their replies, as OpenAI's files and UltraFeedback do, with usual fields."""

import json
from contextlib import suppress
from statistics import fmean
from typing import Any

from asyncrl.types import Row

_REPLY_KEYS = ("response", "completion", "content", "text")
# UltraFeedback's "overall_score" comes last, because its first release gave 10 to many of the worst replies.
_SCORE_KEYS = ("fine-grained_score", "score", "reward", "rating")
_MAX_RATING_DIGITS = 15


def in_usual_form(row: Row) -> Row:
    """Returns a normalized row with "prompt", and "chosen" and "rejected" or "responses", if it has them elsewhere."""
    if "preferred_output" in row:
        return _from_openai_preferences(row)
    if "responses" not in row and _are_objects_with_replies(row.get("completions")):
        return _from_scored_completions(row)
    return row


def from_json_object(value: Any) -> Any:
    """Returns an object that a table's cell holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _from_openai_preferences(row: Row) -> Row:
    renamed = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
    usual = {renamed.get(name, name): value for name, value in row.items()}
    request = from_json_object(row.get("input"))
    if isinstance(request, dict) and "messages" in request:
        del usual["input"]
        usual |= {"prompt": request["messages"], "tools": request.get("tools") or []}
    return usual


def _are_objects_with_replies(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, dict) and "role" not in item and item.keys() & _REPLY_KEYS for item in value)


def _from_scored_completions(row: Row) -> Row:
    """Reads a list of replies that each have a score or a rank. One that has neither is left out."""
    usual = {name: value for name, value in row.items() if name != "completions"}
    if isinstance(usual.get("context"), list) and "prompt" not in usual:
        usual["prompt"] = usual.pop("context")
    scored = [(completion, _score_of(completion)) for completion in row["completions"]]
    scored = [(completion, score) for completion, score in scored if score is not None]
    responses = [next(completion[key] for key in _REPLY_KEYS if key in completion) for completion, _ in scored]
    return usual | {"responses": responses, "scores": [score for _, score in scored]}


def _score_of(completion: dict[str, Any]) -> Any:
    if isinstance(completion.get("rank"), int):
        return -completion["rank"]
    for key in _SCORE_KEYS:
        if completion.get(key) is not None:
            return completion[key]
    annotations = completion.get("annotations")
    aspects = annotations.values() if isinstance(annotations, dict) else []
    ratings = [str(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
    numbers = [int(rating) for rating in ratings if rating.isdecimal() and len(rating) <= _MAX_RATING_DIGITS]
    return fmean(numbers) if numbers else completion.get("overall_score")
