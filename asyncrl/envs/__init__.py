"""Environments: what users write, how it is loaded, and how an episode is played."""
