"""Environments: the API that users write against, and the code that loads it and runs rollouts with it.

A user writes a reward function (function.py), a `ChatEnv` (chat.py), a `Game` (games/) or a token-level `Env`
(tokens.py). `Environment` turns each of these into an `EnvGroupBuilder`, and `play_group` rolls that out.
"""
