"""Groups and data made to order."""

import numpy as np

from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.types import Datum, ModelInput


def make_turn(observed=(5, 6, 7), tokens=(8, 9), kept=0, version=1, logprobs=None):
    return Turn(
        kept=kept,
        observed=np.array(observed, np.int32),
        tokens=np.array(tokens, np.int32),
        logprobs=np.array([-5.0] * len(tokens) if logprobs is None else logprobs, np.float32),
        versions=np.broadcast_to(np.array(version, np.int32), len(tokens)),
        truncated=False,
        text="reply",
    )


def make_group(rewards=(0.0, 1.0), version=1, roles=None, temperature=1.0):
    episodes = [
        Episode(turns=[make_turn(tokens=range(10 + g, 12 + 2 * g), version=version)], reward=float(r), role=role)
        for g, (r, role) in enumerate(zip(rewards, roles or [""] * len(rewards), strict=True))
    ]
    return Group(episodes=episodes, temperature=temperature)


def make_datum(prompt, reply, advantage=1.0, temperature=1.0):
    tokens = np.array([*prompt, *reply])
    mask = np.float32(np.arange(1, len(tokens)) >= len(prompt))
    inputs = {"target_tokens": tokens[1:], "mask": mask, "logprobs": -6 * mask, "advantages": advantage * mask}
    return Datum(ModelInput.from_ints(tokens[:-1]), inputs, temperature)
