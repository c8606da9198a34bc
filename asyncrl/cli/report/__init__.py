"""Reads a live or finished run, for `asyncrl report` and `asyncrl rollouts`."""
