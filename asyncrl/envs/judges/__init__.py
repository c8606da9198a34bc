"""Judges, which say how good a reply is, or which of two is better; and tournaments among a group's replies."""
