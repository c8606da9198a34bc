"""Auxiliary models: those that judge the policy or play against it. None of their tokens is trained on."""
