"""Rewrites the tables of docs/config.md and docs/metrics.md from the code: python -m docs.generate

A table follows a comment that names what it lists. A setting's text is the docstring under its field, and a last
sentence that begins "Default:" replaces its value.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel

from asyncrl.config import Config
from asyncrl.config.env import EnvConfig, JudgeConfig
from asyncrl.config.stages import STAGES
from asyncrl.monitoring import catalogue

PAGES = [Path(__file__).with_name(name) for name in ("config.md", "metrics.md")]


def regenerated(page: Path) -> str:
    tables = re.compile(r"^(<!-- (settings|stages|metrics): (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)
    write = {"settings": _settings_table, "stages": _stages_table, "metrics": _metrics_table}
    return tables.sub(lambda match: match[1] + write[match[2]](match[3]), page.read_text())


def settings(schema: type[BaseModel] = Config, table: str = "") -> Iterator[tuple[str, str, str, str]]:
    """Each one's table, key, default and meaning."""
    notes = {name: text for base in reversed(schema.__mro__) for name, text in _docstrings(base)}
    for name, field in schema.model_fields.items():
        key = f"{table}.{name}".lstrip(".")
        if key in ("env", "env.NAME.judge"):
            yield from settings(*((EnvConfig, "env.NAME") if key == "env" else (JudgeConfig, key)))
        elif isinstance(field.default, BaseModel) and name not in notes:
            yield from settings(type(field.default), key)
        else:
            meaning, _, default = notes.get(name, "").partition("Default: ")
            if not default:
                default = (
                    "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace("`null`", "none")
                )
            yield table or "top", key, default.removesuffix("."), meaning.strip()


def _docstrings(schema: type) -> Iterator[tuple[str, str]]:
    if schema.__module__.startswith("asyncrl."):
        for field, following in pairwise(ast.parse(inspect.getsource(schema)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                yield field.target.id, " ".join(following.value.value.split())


def _settings_table(tables: str) -> str:
    rows = [f"| `{k}` | {d} | {m} |\n" for name in tables.split() for table, k, d, m in settings() if table == name]
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _stages_table(stages: str) -> str:
    """Their keys that reinforcement learning lacks, or has with another default."""
    known, users = set(settings()), {}
    for stage in stages.split():
        for each in settings(STAGES[stage]):
            if each not in known and each[1] != "stage":
                users.setdefault(each[1:], []).append(f"`{stage}`")
    rows = [
        f"| `{k}` | {'all' if len(who) == len(stages.split()) else ', '.join(who)} | {d} | {m} |\n"
        for (k, d, m), who in users.items()
    ]
    return "| Key | For | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)


def _metrics_table(service: str) -> str:
    meters = getattr(catalogue, service).items()
    rows = [f"| `asyncrl_{name}` | {each.kind} | {', '.join(each.labels)} | {each.help} |\n" for name, each in meters]
    return "| Metric | Kind | Labels | |\n|---|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(regenerated(each))
