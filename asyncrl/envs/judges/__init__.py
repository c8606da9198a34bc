"""Judges, which score a completion or say which of two is better, and tournaments among a group's completions."""
