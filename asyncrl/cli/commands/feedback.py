"""The `asyncrl feedback` command."""

from asyncrl.cli.arguments import ConfigFile, Overrides
from asyncrl.cli.running import generate_data
from asyncrl.config.stages import FeedbackConfig


def command(source: ConfigFile, overrides: Overrides = None) -> None:
    """Sample pairs for people or a judge to compare, or rate comments."""
    generate_data(FeedbackConfig, source, overrides)
