"""Rewrites the tables of docs/config.md and docs/metrics.md from the code: python -m docs.generate

Each generated table follows a comment that names what it lists, such as `<!-- settings: lora loss -->`. A setting's
meaning is the docstring under its field. If that docstring ends with "Default: ...", the table shows those words in
place of the field's default value.
"""

import ast
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from asyncrl.config import Config
from asyncrl.config.agent import AgentOptions
from asyncrl.config.env import EnvConfig, EnvExtras, JudgeConfig, McpServer
from asyncrl.config.rules import Guard, Stop
from asyncrl.config.schema import Curriculum
from asyncrl.config.stages import STAGES, CqlOptions
from asyncrl.config.teacher import Teacher
from asyncrl.config.tinker import TinkerServerConfig
from asyncrl.monitoring import catalogue

PAGES = [Path(__file__).with_name(name) for name in ("config.md", "metrics.md", "tinker.md")]
_OPTIONAL_TABLES: dict[str, type[BaseModel]] = {
    "env.NAME.asyncrl": EnvExtras,
    "env.NAME.judge": JudgeConfig,
    "stop": Stop,
    "guard": Guard,
    "curriculum": Curriculum,
}
_GENERATED_TABLE = re.compile(
    r"^(?P<comment><!-- (?P<subject>settings|options|stages|metrics|tinker): (?P<names>.*) -->\n)(?:\|.*\n)*",
    re.MULTILINE,
)


class Setting(NamedTuple):
    """One config key, as the manual shows it. `table` is "top" for a key that is in no table."""

    table: str
    key: str
    default: str
    meaning: str


def regenerated(page: Path) -> str:
    """Returns the page's text with each generated table brought up to date."""
    writers = {
        "settings": _settings_table,
        "options": _options_table,
        "stages": _stages_table,
        "metrics": _metrics_table,
        "tinker": lambda tables: _settings_table(tables, TinkerServerConfig),
    }

    def rewrite(match: re.Match[str]) -> str:
        write = writers[match["subject"]]
        return match["comment"] + write(match["names"].split())

    return _GENERATED_TABLE.sub(rewrite, page.read_text())


def settings(schema: type[BaseModel] = Config, table: str = "") -> Iterator[Setting]:
    """Yields every setting of a schema and of the tables nested in it."""
    docstrings: dict[str, str] = {}
    for base in reversed(schema.__mro__):
        docstrings.update(_field_docstrings(base))

    for name, field in schema.model_fields.items():
        key = f"{table}.{name}" if table else name
        if key == "env":
            yield from settings(EnvConfig, "env.NAME")
        elif key == "teacher":
            yield from settings(Teacher, "teacher.NAME")
        elif key == "env.NAME.asyncrl.mcp":
            yield from settings(McpServer, f"{key}.SERVER")
        elif key in _OPTIONAL_TABLES:
            yield from settings(_OPTIONAL_TABLES[key], key)
        elif isinstance(field.default, BaseModel) and name not in docstrings:
            yield from settings(type(field.default), key)
        else:
            meaning, _, stated_default = docstrings.get(name, "").partition("Default: ")
            default = stated_default.removesuffix(".") or _format_default(field)
            yield Setting(table or "top", key, default, meaning.strip())


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None:
        return "none"
    return f"`{json.dumps(field.default)}`"


def _field_docstrings(schema: type) -> Iterator[tuple[str, str]]:
    """Yields the name and the docstring, as one line, of each documented field that the class itself declares."""
    if not schema.__module__.startswith("asyncrl."):
        return
    class_definition = ast.parse(inspect.getsource(schema)).body[0]
    for statement, following in pairwise(class_definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            docstring = following.value.value
            yield statement.target.id, " ".join(docstring.split())


def _settings_table(tables: Sequence[str], schema: type[BaseModel] = Config) -> str:
    """Returns a table of the settings in the named config tables, by default those of RL."""
    rows = []
    for table in tables:
        for setting in settings(schema):
            if setting.table == table:
                rows.append([f"`{setting.key}`", setting.default, setting.meaning])
    return _markdown_table(["Key", "Default", "Meaning"], rows)


def _options_table(kinds: Sequence[str]) -> str:
    """Returns a table of the options of those kinds that declare theirs as a schema."""
    schemas = {"agent": AgentOptions, "cql": CqlOptions}
    options = [option for kind in kinds for option in settings(schemas[kind])]
    rows = [[f"`{option.key}`", option.default, option.meaning] for option in options]
    return _markdown_table(["Option", "Default", "Meaning"], rows)


def _stages_table(stages: Sequence[str]) -> str:
    """Returns a table of the named stages' settings that RL lacks, or has with another default or meaning."""
    rl_settings = set(settings())
    stages_by_setting: dict[Setting, list[str]] = defaultdict(list)
    for stage in stages:
        for setting in settings(STAGES[stage]):
            if setting not in rl_settings and setting.key != "stage":
                stages_by_setting[setting].append(f"`{stage}`")

    rows = []
    for setting, its_stages in stages_by_setting.items():
        applies_to = "all" if len(its_stages) == len(stages) else ", ".join(its_stages)
        rows.append([f"`{setting.key}`", applies_to, setting.default, setting.meaning])
    return _markdown_table(["Key", "For", "Default", "Meaning"], rows)


def _metrics_table(services: Sequence[str]) -> str:
    """Returns a table of the Prometheus metrics of the named services, such as LEARNER."""
    rows = []
    for service in services:
        for name, metric in getattr(catalogue, service).items():
            rows.append([f"`asyncrl_{name}`", metric.kind, ", ".join(metric.labels), metric.help])
    return _markdown_table(["Metric", "Type", "Labels", "Meaning"], rows)


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cells) + " |\n"

    rule = "|---" * len(header) + "|\n"
    return line(header) + rule + "".join(line(row) for row in rows)


if __name__ == "__main__":
    for generated_page in PAGES:
        generated_page.write_text(regenerated(generated_page))
