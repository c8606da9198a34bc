"""The `asyncrl` command.

`app` assembles the commands, and `commands/` has one module for each. The other modules do the commands' work. They
may import torch, so a command imports them only when it runs.
"""
