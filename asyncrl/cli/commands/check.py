"""The `asyncrl check` command."""

from asyncrl.cli.arguments import ConfigOrRecipe, Overrides
from asyncrl.cli.running import heavy_imports, serve
from asyncrl.config.loading import read_tree


def command(source: ConfigOrRecipe, overrides: Overrides = None) -> None:
    """Validate a config, and show its problems as they are read. Loads no weights."""
    read_tree(source, overrides or [])  # This reports an unreadable config before the slow imports.
    with heavy_imports():
        from asyncrl.cli.check import check_any

    serve(lambda stopping: check_any(source, overrides or []), 0)
