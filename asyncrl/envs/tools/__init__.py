"""Tools: Python functions that a model calls, and the ways in which models write a call."""
