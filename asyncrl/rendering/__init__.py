"""Converts between chat messages and tokens, with the model's own chat template and tool-call format."""
