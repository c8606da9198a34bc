"""The `asyncrl offline` command."""

from asyncrl.cli.arguments import ConfigFile, JsonLogs, Overrides
from asyncrl.cli.running import train_stage
from asyncrl.config.stages import OfflineConfig


def command(source: ConfigFile, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Train on an earlier run's rollouts, or on scored replies."""
    train_stage(OfflineConfig, source, overrides, json_logs)
