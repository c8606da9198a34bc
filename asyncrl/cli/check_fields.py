"""Finds the columns of text in an RL data set that neither the prompt nor the reward reads."""

import re
from collections.abc import Iterator
from pathlib import Path

from asyncrl.data.answers import USUAL_ANSWER_FIELDS
from asyncrl.data.chats import has_unread_text
from asyncrl.data.choices import CHOICE_FIELDS
from asyncrl.data.prompt_template import template_fields, variable_name
from asyncrl.data.prompts import ProblemRow, prompt_field_of, shown_choices, shown_tools
from asyncrl.data.rows import normalize_name, values_named
from asyncrl.envs.environment import Environment
from asyncrl.envs.graders.code.tasks import fields_read_by_task
from asyncrl.types import Row

_VERL_FIELDS = ("data_source", "reward_model", "extra_info", "ability", "agent_name")


class UnreadFields:
    """Collects such columns. The user's code counts as reading a field if the field's name is in its source."""

    def __init__(self, env: Environment) -> None:
        self.names: set[str] = set()
        self._env = env
        kinds = [kind for kind in (env.code.kind, *env.code.named.values()) if not kind.is_builtin]
        sources = [Path(kind.source_file).read_text("utf-8", "replace") for kind in kinds if kind.source_file]
        self._code = "\n".join([*sources, str(list(env.settings.options.values()))]).lower()

    def add(self, row: Row, prompt: str) -> None:
        """Looks at one row, given the text of its first prompt."""
        problem = ProblemRow.of(row, self._env.settings)
        read = {variable_name(name.partition(".")[0]) for name in self._read_by_asyncrl(problem)}
        for name, value in row.items():
            is_in_code = re.search(rf"(?<!\w){re.escape(normalize_name(name))}(?!\w)", self._code)
            is_unread = has_unread_text(value, prompt) or _has_unread_numbers(value, prompt)
            if variable_name(name) not in read and not is_in_code and is_unread:
                self.names.add(name)

    def _read_by_asyncrl(self, problem: ProblemRow) -> Iterator[str]:
        settings = self._env.settings
        yield from ("id", *settings.image_fields)
        if template := settings.extras.prompt_template:
            yield from template_fields(template)
        else:
            yield settings.prompt_field or prompt_field_of(problem)
        if shown_choices(problem) and not template:
            yield from CHOICE_FIELDS
        if shown_tools(problem) and not settings.tools:
            yield "tools"
        if settings.judge and settings.judge.reference_field:
            yield settings.judge.reference_field
        yield from (teacher.hint_field for teacher in self._env.teachers.values() if teacher.hint_field)
        if settings.kind in ("math", "match") and "answer_field" not in settings.options:
            yield next((name for name in USUAL_ANSWER_FIELDS if values_named(problem, name)), "reward_model")
        if settings.kind in ("code", "debug"):
            yield from fields_read_by_task(problem, settings.options.get("tests_field"))
        if settings.kind == "verl":
            yield from _VERL_FIELDS


def _has_unread_numbers(value: object, prompt: str) -> bool:
    """Returns whether the value is a list of numbers, such as a puzzle's, of which the prompt lacks some."""
    return isinstance(value, list) and any(isinstance(item, int | float) and str(item) not in prompt for item in value)
