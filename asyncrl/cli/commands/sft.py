"""The `asyncrl sft` command."""

from asyncrl.cli.arguments import ConfigFile, JsonLogs, Overrides
from asyncrl.cli.running import train_stage
from asyncrl.config.stages import SftConfig


def command(source: ConfigFile, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Fine-tune on chats, or on prompts and their replies."""
    train_stage(SftConfig, source, overrides, json_logs)
