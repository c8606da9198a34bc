"""From a TOML file or a recipe, and `key=value` overrides, to a config whose paths are absolute."""

import os
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.config.env import EnvConfig
from asyncrl.config.schema import Common, Config
from asyncrl.config.services import Rollout
from asyncrl.config.stages import STAGES, AnyConfig
from asyncrl.config.validation import validate
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.files import text_encoding

C = TypeVar("C", bound=Common)

RECIPES = Path(__file__).parent.parent / "recipes"
_ALWAYS_TEXT = ("run_dir",), ("adapter",), ("revision",)  # though they may look like a number or a date
_NAMING_CODE = ("kind", "tools", "judge", "opponents", "eval_opponents", "seats")


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    return load_as(Config, source, overrides)


def load_as(schema: type[C], source: str, overrides: Sequence[str] = ()) -> C:
    tree, stage = read_tree(source, overrides), schema.model_fields["stage"].default
    if (stated := stage_of(tree)) != stage and (stated or (stage == "rl" and "data" in tree)):
        if stated is None:
            raise UserError(f"{source} has data, and no [env.NAME] table to hold it. Add one, or run `asyncrl sft`.")
        raise UserError(f"{source} is for `asyncrl {'train' if stated == 'rl' else stated}`. Run that command.")
    return validate(schema, tree)


def load_any(source: str, overrides: Sequence[str] = ()) -> AnyConfig:
    """Of one that says what it is for, as a run folder's does."""
    tree = read_tree(source, overrides)
    return validate(STAGES[stage_of(tree) or "rl"], tree)


def stage_of(tree: Mapping[str, Any]) -> str | None:
    """None if it does not say."""
    if "stage" not in tree:
        return "rl" if "env" in tree else None
    if (stage := str(tree["stage"])) not in STAGES:
        raise UserError(f'There is no stage "{stage}". {suggestion(stage, STAGES)}')
    return stage


def read_tree(source: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Paths in a file are relative to that file; those in an override, and a recipe's own folders, to the current."""
    file = _find(source)
    tree = _read(file)
    tree.setdefault("run_dir", f"runs/{file.stem}")
    home = Path.cwd() if file.parent == RECIPES else file.absolute().parent
    if file.parent == RECIPES:
        _anchor(tree["env"], ("env",), RECIPES)
    _anchor(tree, (), home)
    for override in overrides:
        _apply(tree, override)
    if "env" in tree and isinstance(tree.setdefault("rollout", {}), dict):
        tree["rollout"].setdefault("code_dir", _absolute(".", home))
    return tree


def override_rollout(rollout: Rollout, overrides: Sequence[str]) -> Rollout:
    """A worker's own settings, laid over the run's."""
    tree = {"rollout": rollout.model_dump()}
    for override in overrides:
        if not override.startswith("rollout."):
            raise UserError(f'A worker may set only rollout.* keys. Give "{override}" to the learner.')
        _apply(tree, override)
    return validate(Rollout, tree["rollout"], "rollout.")


def env_settings(kind: str, overrides: Sequence[str]) -> EnvConfig:
    """One environment's table, from the command line alone."""
    table: dict[str, Any] = {}
    for override in overrides:
        _apply(table, override)
    return validate(EnvConfig, table | {"kind": kind})


def _find(source: str) -> Path:
    recipes = {file.stem: file for file in sorted(RECIPES.glob("*.toml"))}
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source in recipes:
        return recipes[source]
    if (path / "config.toml").is_file():
        raise UserError(f"{source} is a folder. Did you mean {path / 'config.toml'}?")
    fault = f"{source} is a folder" if path.is_dir() else f'There is no config file or recipe "{source}"'
    raise UserError(f"{fault}. Name a TOML file, or a recipe: {', '.join(recipes)}.")


def _read(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        return tomllib.loads(data.decode(text_encoding(data)))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML: {error}.") from None


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise UserError(f'Cannot read "{override}". Write a setting as key=value, such as steps=10.')
    table = tree
    for name in path[:-1]:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise UserError(f'Cannot set "{key}": {name} is a value, not a table.')
    if not text:
        table.pop(path[-1], None)
        return
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    if path in _ALWAYS_TEXT and not isinstance(value, str):
        value = text
    table[path[-1]] = _anchor(value, path, Path.cwd())
    if path[0] == "env" and path[2:3] and path[2] in _NAMING_CODE:
        table[path[-1]] = _code_here(table[path[-1]])


def _code_here(value: Any) -> Any:
    """In a file "file.py:name" stays as written, and is found in code_dir."""
    if isinstance(value, dict):
        return {key: _code_here(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_code_here, value))
    return _absolute(value, Path.cwd()) if isinstance(value, str) and re.fullmatch(r".+\.py:\w+", value) else value


def _anchor(value: Any, path: tuple[str, ...], home: Path) -> Any:
    """Make the paths within `value`, which stands at `path` in the config, absolute."""
    if isinstance(value, dict):
        value.update({key: _anchor(inner, (*path, key), home) for key, inner in value.items()})
    elif isinstance(value, str) and value:
        match path:
            case ("env", _, "data" | "eval_data") | ("data" | "eval_data",) if value.startswith("hf://"):
                return value
            case ("builder",) | ("rescore", "kind") | ("judge", "function") | ("rescore", "judge", "function"):
                return _absolute(value, home) if ".py:" in value else value
            case ("rollout", "sglang", "command") if program := re.match(r"""[^\s'"]*/[^\s'"]*""", value):
                return shlex.quote(_absolute(program[0], home)) + value[program.end() :]
            case (
                ("run_dir" | "adapter" | "data" | "eval_data" | "principles",)
                | (*_, "judge", "principles")
                | ("learner", "key")
                | ("rollout", "code_dir" | "model_path")
                | ("env", _, "data" | "eval_data")
            ):
                return _absolute(value, home)
            case ("model",) | (*_, "judge" | "critic", "model" | "classifier") | ("env", _, "players", _, "model"):
                is_named = path != ("model",) and value == "base"
                if value.startswith((".", "~")) or ((home / value).is_dir() and not is_named):
                    return _absolute(value, home)
    return value


def _absolute(path: str, home: Path) -> str:
    return os.path.normpath(home / Path(path).expanduser())
