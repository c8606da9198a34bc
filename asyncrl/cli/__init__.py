"""The `asyncrl` command: one module for each subcommand."""
