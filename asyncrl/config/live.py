"""Says which settings may change while a run goes on, and applies such changes to a config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from asyncrl.config.changes import find_changes
from asyncrl.config.loading import apply_override, learning_rate_warning
from asyncrl.config.presets import preset_of
from asyncrl.config.schema import Config, Training
from asyncrl.config.validation import validate
from asyncrl.runtime.errors import UserError, suggestion

C = TypeVar("C", bound=Training)

_LIVE_IN_RL = re.compile(
    r"""
    (optimizer|loss|trust_region|stop|guard)\..+
    | steps | groups_per_step | group_size | max_lag | max_age | eval\.every
    | env\.[^.]+\.weight
    | (env\.[^.]+\.)? sampling\.(temperature|top_p|top_k|max_tokens|stop|max_turns|episode_tokens)
    """,
    re.VERBOSE,
)
_LIVE_IN_STAGES = re.compile(r"optimizer\.(learning_rate|schedule|warmup_steps)|eval\.every")


def with_live_overrides(config: C, overrides: Sequence[str]) -> C:
    """Returns the config with these `key=value` applied. Raises if any is invalid, or cannot change in a live run."""
    tree = config.resolved()
    for override in overrides:
        apply_override(tree, override)
    if preset := preset_of(tree):
        raise UserError(f"{preset} is a preset, which cannot be chosen while the run goes on. Set its keys one by one.")
    if isinstance(config, Config):
        for name in tree.get("env", {}).keys() - config.env.keys():
            raise UserError(f"The run has no env.{name}. {suggestion(name, config.env)}")
    changed_config = validate(type(config), tree)
    changes = find_changes(config.flattened(), changed_config.flattened())
    live_keys = _LIVE_IN_RL if isinstance(config, Config) else _LIVE_IN_STAGES
    if fixed_keys := [key for key in changes if not live_keys.fullmatch(key)]:
        raise UserError(f"{', '.join(fixed_keys)} cannot change while the run goes on. Set that when you resume it.")
    warning = learning_rate_warning(changed_config.optimizer.learning_rate)
    if warning and "optimizer.learning_rate" in changes:
        raise UserError(warning)
    return _with_tables_of(changed_config, list(changes), config)


def with_values(config: C, values: Mapping[str, Any]) -> C:
    """Returns the config with these values under their dotted keys. None removes a key."""
    tree = config.resolved()
    for key, value in values.items():
        *table_names, name = key.split(".")
        table = tree
        for table_name in table_names:
            table = table.setdefault(table_name, {})
        table.pop(name, None)
        if value is not None:
            table[name] = value
    return _with_tables_of(validate(type(config), tree), list(values), config)


def _with_tables_of(changed_config: C, keys: Sequence[str], config: C) -> C:
    """Takes over only the top-level tables of these keys. The others still know which of their keys the user set."""
    names = {key.partition(".")[0] for key in keys}
    return config.model_copy(update={name: getattr(changed_config, name) for name in names})
