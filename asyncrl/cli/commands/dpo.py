"""The `asyncrl dpo` command."""

from asyncrl.cli.arguments import ConfigFile, JsonLogs, Overrides
from asyncrl.cli.running import train_stage
from asyncrl.config.stages import DpoConfig


def command(source: ConfigFile, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Train on chosen and rejected replies."""
    train_stage(DpoConfig, source, overrides, json_logs)
