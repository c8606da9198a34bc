"""The `asyncrl constitutional` command."""

from asyncrl.cli.arguments import ConfigFile, Overrides
from asyncrl.cli.running import generate_data
from asyncrl.config.stages import ConstitutionalConfig


def command(source: ConfigFile, overrides: Overrides = None) -> None:
    """Critique and revise replies by principles, into data for SFT and DPO."""
    generate_data(ConstitutionalConfig, source, overrides)
