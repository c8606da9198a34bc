"""Loads a config from a TOML file or a recipe, applies `key=value` overrides, and makes its paths absolute."""

import json
import logging
import os
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.config.env import EnvConfig
from asyncrl.config.presets import departures_from, describe_preset, preset_of
from asyncrl.config.schema import Common, Config, Training
from asyncrl.config.services import Rollout
from asyncrl.config.stages import STAGES, AnyConfig
from asyncrl.config.validation import validate
from asyncrl.runtime.encoding import text_encoding
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.process import PINNED_CONFIG

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Common)

RECIPES = Path(__file__).parent.parent / "recipes"
# An override of one of these keys is a string, even if it looks like a number or a date.
_ALWAYS_TEXT = (("run_dir",), ("adapter",), ("revision",))
_HUGE_LEARNING_RATE = 0.1
_KEYS_THAT_NAME_CODE = ("kind", "tools", "judge", "opponents", "eval_opponents", "seats", "functions", "function")


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Returns the RL config in a TOML file or a named recipe, with `key=value` overrides applied."""
    return load_as(Config, source, overrides)


def load_as(schema: type[C], source: str, overrides: Sequence[str] = ()) -> C:
    """Returns the config as an instance of `schema`. It refuses a file that is meant for another stage."""
    tree = read_tree(source, overrides)
    expected_stage = schema.model_fields["stage"].default
    stage = stage_of(tree)
    if stage is None and expected_stage == "rl" and "data" in tree and not isinstance(tree["data"], dict):
        raise UserError(f"{source} has data, and no [env.NAME] table to hold it. Add one, or run `asyncrl sft`.")
    if stage is not None and stage != expected_stage:
        command = "train" if stage == "rl" else stage
        raise UserError(f"{source} is for `asyncrl {command}`. Run that command.")
    config = validate(schema, tree)
    if isinstance(config, Training) and (warning := learning_rate_warning(config.optimizer.learning_rate)):
        log.warning("%s", warning)
    if isinstance(config, Config) and (preset := preset_of(tree)):
        log.info("%s", describe_preset(preset))
        if departures := departures_from(preset, config.flattened()):
            log.warning("Your own settings win, so this is not plain %s: %s.", preset, "; ".join(departures))
    return config


def learning_rate_warning(rate: float) -> str | None:
    """Returns a warning if the rate is so high that it must be a slip."""
    if rate < _HUGE_LEARNING_RATE:
        return None
    digits, _, exponent = f"{rate:e}".partition("e")
    guess = f" Did you mean {float(digits):g}e-{int(exponent)}?" if int(exponent) >= 3 else ""
    return f"optimizer.learning_rate = {rate:g} would wreck the model. The usual rates are 1e-5 to 1e-3.{guess}"


def load_any(source: str, overrides: Sequence[str] = ()) -> AnyConfig:
    """Returns the config of whichever stage the file names. A run folder's config always names its stage."""
    tree = read_tree(source, overrides)
    return validate(STAGES[stage_of(tree) or "rl"], tree)


def stage_of(tree: Mapping[str, Any]) -> str | None:
    """Returns the stage that an unvalidated config is for, or None if it does not say."""
    if "stage" not in tree:
        return "rl" if "env" in tree else None
    stage = str(tree["stage"])
    if stage not in STAGES:
        raise UserError(f'There is no stage "{stage}". {suggestion(stage, STAGES)}')
    return stage


def read_tree(source: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the unvalidated config as nested dicts, with the overrides applied and its paths made absolute.

    A path in a file is relative to that file, and a path in an override to the current folder. A recipe's
    environments find their files beside the recipe, and its other paths are relative to the current folder.
    """
    file, content = _pinned(source) or (_find_file(source), None)
    tree = _read_toml(file, content or file)
    tree.setdefault("run_dir", f"runs/{file.stem}")
    if file.parent == RECIPES:
        _resolve_paths(tree["env"], ("env",), RECIPES)
        base_dir = Path.cwd()
    else:
        base_dir = file.absolute().parent
    _resolve_paths(tree, (), base_dir)

    for override in overrides:
        apply_override(tree, override)

    if "env" in tree:
        rollout = tree.setdefault("rollout", {})
        if isinstance(rollout, dict):
            rollout.setdefault("code_dir", _absolute(".", base_dir))
    return tree


def pin_config(source: str) -> None:
    """Has this process and its children read the config as it is now, even if its file is edited before they start."""
    if _pinned(source):
        return
    file = _find_file(source)
    descriptor = os.memfd_create("config")
    with suppress(OSError):  # Reading the config itself reports that.
        os.write(descriptor, file.read_bytes())
        os.environ[PINNED_CONFIG] = json.dumps([source, str(file.absolute()), f"/proc/{os.getpid()}/fd/{descriptor}"])


def _pinned(source: str) -> tuple[Path, Path] | None:
    """Returns the config's own path and that of its copy, if this process or its parent has pinned it."""
    pinned_source, file, copy = json.loads(os.environ.get(PINNED_CONFIG) or '["", "", ""]')
    return (Path(file), Path(copy)) if pinned_source == source and Path(copy).is_file() else None


def override_rollout(rollout: Rollout, overrides: Sequence[str]) -> Rollout:
    """Returns the run's `[rollout]` table with one worker's own overrides applied."""
    tree = {"rollout": rollout.model_dump()}
    for override in overrides:
        if not override.startswith("rollout."):
            raise UserError(f'A worker may set only rollout.* keys. Give "{override}" to the learner.')
        apply_override(tree, override)
    return validate(Rollout, tree["rollout"], "rollout.")


def env_settings(kind: str, overrides: Sequence[str]) -> EnvConfig:
    """Returns an environment's table that is built from command-line overrides alone."""
    table: dict[str, Any] = {}
    for override in overrides:
        apply_override(table, override)
    return validate(EnvConfig, table | {"kind": kind})


def _find_file(source: str) -> Path:
    recipes = {file.stem: file for file in sorted(RECIPES.glob("*.toml"))}
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source in recipes:
        return recipes[source]
    if (path / "config.toml").is_file():
        raise UserError(f"{source} is a folder. Did you mean {path / 'config.toml'}?")
    problem = f"{source} is a folder" if path.is_dir() else f'There is no config file or recipe "{source}"'
    raise UserError(f"{problem}. Name a TOML file, or a recipe: {', '.join(recipes)}.")


def _read_toml(file: Path, content: Path) -> dict[str, Any]:
    """Parses `content`, which is the file or its pinned copy."""
    try:
        data = content.read_bytes()
        return tomllib.loads(data.decode(text_encoding(data)))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file} cannot be read as text ({error.reason}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML: {error}.") from None


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Applies one `key=value` in place. An empty value removes the key, which restores its default."""
    key, equals, text = override.partition("=")
    key_path = tuple(key.strip().split("."))
    if not equals or not all(key_path):
        raise UserError(f'Cannot read "{override}". Write a setting as key=value, such as steps=10.')

    *table_names, last_name = key_path
    table = tree
    for name in table_names:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise UserError(f'Cannot set "{key}": {name} is a value, not a table.')
    if not text:
        table.pop(last_name, None)
        return

    value = _resolve_paths(_parse_value(text, key_path), key_path, Path.cwd())
    if key_path[0] == "env" and len(key_path) > 2 and key_path[2] in _KEYS_THAT_NAME_CODE:
        value = _resolve_code_paths(value)
    table[last_name] = value


def _parse_value(text: str, key_path: tuple[str, ...]) -> Any:
    """Reads an override's value as TOML, or else as a string without quotes."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    if key_path in _ALWAYS_TEXT and not isinstance(value, str):
        return text
    return value


def _resolve_code_paths(value: Any) -> Any:
    """Resolves each "file.py:name" in an override against the current folder.

    In a config file such a name stays as written, and each worker looks for it in `rollout.code_dir`.
    """
    if isinstance(value, dict):
        return {key: _resolve_code_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_resolve_code_paths(inner) for inner in value]
    if isinstance(value, str) and re.fullmatch(r".+\.py:\w+", value):
        return _absolute(value, Path.cwd())
    return value


def _resolve_paths(value: Any, key_path: tuple[str, ...], base_dir: Path) -> Any:
    """Makes the paths within `value` absolute, and returns it. `key_path` is the value's place in the config."""
    if isinstance(value, dict):
        for key, inner in value.items():
            value[key] = _resolve_paths(inner, (*key_path, key), base_dir)
    elif isinstance(value, str) and value:
        return _resolve_string(value, key_path, base_dir)
    return value


def _resolve_string(value: str, key_path: tuple[str, ...], base_dir: Path) -> str:
    """Makes a setting absolute if its key and its form show that it is a path."""
    match key_path:
        case ("env", _, "data" | "eval_data") | ("data" | "eval_data",) if value.startswith("hf://"):
            return value
        case ("builder",) | ("rescore", "kind") | ("judge", "function") | ("rescore", "judge", "function"):
            if ".py:" in value:
                return _absolute(value, base_dir)
        case ("rollout", "sglang", "command"):
            # Only a program with a slash in it is a path. A bare name is left to the search in PATH.
            if program := re.match(r"""[^\s'"]*/[^\s'"]*""", value):
                arguments = value[program.end() :]
                return shlex.quote(_absolute(program[0], base_dir)) + arguments
        case (
            ("run_dir" | "adapter" | "data" | "eval_data" | "principles",)
            | (*_, "judge", "principles")
            | ("learner", "key")
            | ("teacher", _, "adapter")
            | ("rollout", "code_dir" | "model_path")
            | ("env", _, "data" | "eval_data")
        ):
            return _absolute(value, base_dir)
        case (
            ("model",)
            | (*_, "judge" | "critic", "model" | "classifier")
            | ("env", _, "players", _, "model")
            | ("teacher", _, "model")
        ):
            means_own_model = key_path != ("model",) and value in ("base", "self")
            if value.startswith((".", "~")) or ((base_dir / value).is_dir() and not means_own_model):
                return _absolute(value, base_dir)
    return value


def _absolute(path: str, base_dir: Path) -> str:
    return os.path.normpath(base_dir / Path(path).expanduser())
