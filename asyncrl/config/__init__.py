"""A run's settings: their schema, and the code that reads them from TOML and the command line."""

from asyncrl.config.loading import load_config, override_rollout
from asyncrl.config.schema import Config

__all__ = ["Config", "load_config", "override_rollout"]
