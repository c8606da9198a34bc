"""The `asyncrl reward-model` command."""

from asyncrl.cli.arguments import ConfigFile, JsonLogs, Overrides
from asyncrl.cli.running import train_stage
from asyncrl.config.stages import RewardModelConfig


def command(source: ConfigFile, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Learn a reward from comparisons, labels or ratings."""
    train_stage(RewardModelConfig, source, overrides, json_logs)
