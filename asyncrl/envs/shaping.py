"""Reward shaping: what an episode's length, and a truncated completion, do to its reward."""

from dataclasses import replace

from asyncrl.config.env import EnvConfig
from asyncrl.types import Metrics, Trajectory, TrajectoryGroup

# As in DAPO, the overlong penalty begins at this fraction of max_tokens.
_PENALTY_START = 0.8


def shaped(group: TrajectoryGroup, settings: EnvConfig, max_tokens: int) -> TrajectoryGroup:
    """Returns the group with `rewards.length` and `truncation` applied to its final rewards."""
    rewards_G = []
    metrics_G = []
    episodes = zip(group.trajectories_G, group.final_rewards_G, group.metrics_G, strict=True)
    for trajectory, final_reward, metrics in episodes:
        steps = trajectory.transitions
        terms: Metrics = {}
        # A reward function that returns a part named "length" replaces this term.
        has_own_length = any("length" in step.metrics for step in steps)
        if "length" in settings.rewards and not has_own_length:
            terms["length"] = -sum(len(step.ac.tokens) for step in steps) / max_tokens
            final_reward += settings.rewards["length"] * terms["length"]
        if settings.truncation == "penalty":
            terms["overlong"] = _overlong_penalty(trajectory, max_tokens)
            final_reward += terms["overlong"]
        elif settings.truncation == "zero" and is_truncated_episode(trajectory):
            final_reward = -sum(step.reward for step in steps)  # This makes the episode's total reward 0.
        rewards_G.append(final_reward)
        metrics_G.append(metrics | terms)
    return replace(group, final_rewards_G=rewards_G, metrics_G=metrics_G)


def is_truncated_episode(trajectory: Trajectory) -> bool:
    """Returns whether the episode ran out of budget, or any of its completions hit the token limit."""
    return trajectory.out_of_budget or any(step.ac.stop_reason == "length" for step in trajectory.transitions)


def _overlong_penalty(trajectory: Trajectory, max_tokens: int) -> float:
    """Returns a penalty that falls linearly from 0 to -1 as the longest completion approaches `max_tokens`."""
    if is_truncated_episode(trajectory):
        fraction = 1.0
    else:
        longest = max((len(step.ac.tokens) for step in trajectory.transitions), default=0)
        fraction = longest / max_tokens
    return -max(0.0, fraction - _PENALTY_START) / (1 - _PENALTY_START)
