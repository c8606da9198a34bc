"""Builds turns, groups and training data without a model."""

import numpy as np

from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.types import Datum, ModelInput


def make_turn(observed=(5, 6, 7), tokens=(8, 9), kept=0, version=1, logprobs=None):
    """Returns a turn. `version` is one policy version for all of its tokens, or one for each."""
    if logprobs is None:
        logprobs = [-5.0] * len(tokens)
    return Turn(
        kept=kept,
        observed=np.array(observed, np.int32),
        tokens=np.array(tokens, np.int32),
        logprobs=np.array(logprobs, np.float32),
        versions=np.broadcast_to(np.array(version, np.int32), len(tokens)),
        truncated=False,
        text="reply",
    )


def make_group(rewards=(0.0, 1.0), version=1, roles=None, temperature=1.0):
    """Returns a group with a one-turn episode for each reward. Each reply is a token longer than the one before."""
    roles = roles or [""] * len(rewards)
    episodes = []
    for index, (reward, role) in enumerate(zip(rewards, roles, strict=True)):
        turn = make_turn(tokens=range(10 + index, 12 + 2 * index), version=version)
        episodes.append(Episode(turns=[turn], reward=float(reward), role=role))
    return Group(episodes=episodes, temperature=temperature)


def make_datum(prompt, reply, advantage=1.0, temperature=1.0):
    """Returns a datum that trains on the reply, as if each of its tokens had been sampled with a logprob of -6."""
    tokens = np.array([*prompt, *reply])
    is_reply = np.arange(1, len(tokens)) >= len(prompt)
    mask = is_reply.astype(np.float32)
    inputs = {"target_tokens": tokens[1:], "mask": mask, "logprobs": -6 * mask, "advantages": advantage * mask}
    return Datum(ModelInput.from_ints(tokens[:-1]), inputs, temperature)
