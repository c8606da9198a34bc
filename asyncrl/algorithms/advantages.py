"""How much better each episode did than the others of its group."""

import numpy as np

from asyncrl.config.schema import Advantage
from asyncrl.protocol.group import Group

_ROUNDING = 1e-12  # 0.1 + 0.2 and 0.3 are the same reward


def advantages(group: Group, settings: Advantage) -> list[float]:
    """Reward minus the mean over the episodes of the same role. Equal rewards give exact zeros."""
    rewards_G = np.array([episode.reward for episode in group.episodes])
    roles_G = np.array([episode.role for episode in group.episodes])
    counts_G = np.array([not episode.excluded for episode in group.episodes])
    advantages_G = np.zeros(len(rewards_G))
    for role in set(roles_G[counts_G]):
        rewards = rewards_G[peers_G := counts_G & (roles_G == role)]
        if np.ptp(rewards) <= (rounding := _ROUNDING * max(1.0, np.abs(rewards).max())):
            continue
        if settings.best_of_n:  # equals share the weight
            advantages_G[peers_G] = (is_best := rewards >= rewards.max() - rounding) / is_best.sum()
            continue
        centred = rewards - rewards.mean()
        if settings.leave_one_out:  # r - mean(the others) = (r - mean) * n / (n - 1)
            centred *= len(rewards) / (len(rewards) - 1)
        advantages_G[peers_G] = centred / rewards.std(ddof=1) if settings.scale else centred
    is_trained_G = [not all(turn.masked for turn in episode.turns) for episode in group.episodes]
    return list(map(float, np.where(is_trained_G, advantages_G, 0.0)))


def has_signal(group: Group) -> bool:
    return any(advantages(group, Advantage()))
