"""Checking settings against a schema or a signature, with errors in the user's terms."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic_core import ErrorDetails

from asyncrl.config.section import OpenSection, Section
from asyncrl.runtime.errors import UserError, suggestion

S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], table: Mapping[str, Any], prefix: str = "") -> S:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        raise UserError("\n".join(_explain(schema, fault, prefix) for fault in error.errors())) from None


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of a function or a constructor."""
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # an annotation that only type checkers can see
        signature = inspect.signature(target)
    return {name: p for name, p in signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


class _Options(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())


def declared_options(
    target: Callable[..., Any],
    section: OpenSection,
    prefix: str,
    supplied: Collection[str],
    *more: Mapping[str, inspect.Parameter],
) -> dict[str, Any]:
    """The section's options, checked against those of the target's parameters, and more, that are not supplied."""
    declared = {name: p for each in (*more, parameters(target)) for name, p in each.items() if name not in supplied}
    own_keys = type(section).model_fields
    for key in section.options:
        if key not in declared:
            raise UserError(f'Unknown key "{prefix}{key}". {suggestion(key, [*declared, *own_keys])}')
    for key in declared.keys() & own_keys:
        raise UserError(f'{prefix}{key} is a setting of asyncrl\'s own. Rename the parameter "{key}" in your code.')
    fields: dict[str, Any] = {
        name: (
            Any if p.annotation is p.empty or isinstance(p.annotation, str) else p.annotation,
            ... if p.default is p.empty else p.default,
        )
        for name, p in declared.items()
    }
    checked = validate(create_model("Options", __base__=_Options, **fields), section.options, prefix)
    return {key: getattr(checked, key) for key in section.options}


def _explain(schema: type[BaseModel], fault: ErrorDetails, prefix: str) -> str:
    path = [str(part) for part in fault["loc"] if part != "[key]"]
    key = prefix + ".".join(path)
    match fault["type"]:
        case "extra_forbidden":
            return f'Unknown key "{key}". {_nearest_key(schema, path)}'
        case "missing" | "too_short" if key == "env":
            return "There is no environment. Add a table such as [env.mine], with a kind."
        case "missing":
            is_parameter = issubclass(schema, _Options) and prefix.startswith("env.")
            advice = f""" If it is a field of the row, take problem and read problem["{path[0]}"].""" * is_parameter
            return f"{key} is not set, and has no default. Set it.{advice}"
        case "model_type" | "dict_type" if path[0] == "env" and len(path) < 3:
            return f"{key} must be a table. Put an environment's keys under a name: [env.mine]."
        case "model_type" | "dict_type":
            return f"{key} must be a table: write [{key}] with keys below it, or {key}.KEY=VALUE."
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(fault["input"], dict) or {"secret", "secrets"} & set(path[2:]):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} = {json.dumps(fault['input'], default=str, ensure_ascii=False)}: {reason}."


def _nearest_key(schema: type[BaseModel], path: list[str]) -> str:
    *table, word = path
    keys = list(_keys(schema))
    here = [key[-1] for key in keys if len(key) == len(path) and all(map(_same_table, key, table))]
    word = {"lr": "learning_rate", "max_steps": "steps", "max_new_tokens": "max_tokens", "r": "rank"}.get(word, word)
    elsewhere = [".".join(key) for key in keys if key[-1] == word and word not in here]
    if elsewhere:
        home = min(elsewhere, key=len)
        return f'Did you mean "{home}"' + ("?" if "." in home else ", above the first [table]?")
    return suggestion(word, here)


def _same_table(declared: str, written: str) -> bool:
    return declared in (written, "NAME")


def _keys(schema: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in schema.model_fields.items():
        yield (name,)
        inner: Any = field.annotation
        path: tuple[str, ...] = (name,)
        if get_origin(inner) is UnionType:
            inner = get_args(inner)[0]
        if get_origin(inner) is dict:
            inner, path = get_args(inner)[1], (name, "NAME")
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            yield from ((*path, *key) for key in _keys(inner))
