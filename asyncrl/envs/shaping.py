"""What an episode's length, and a reply that was cut, do to its reward."""

from dataclasses import replace

from asyncrl.config.env import EnvConfig
from asyncrl.types import Trajectory, TrajectoryGroup

_FREE_SHARE = 0.8  # of max_tokens, before the penalty begins: DAPO's


def shaped(played: TrajectoryGroup, settings: EnvConfig, max_tokens: int) -> TrajectoryGroup:
    rewards_G, metrics_G = [], []
    for trajectory, final, metrics in zip(played.trajectories_G, played.final_rewards_G, played.metrics_G, strict=True):
        steps, parts = trajectory.transitions, {}
        # A function that returns a part of that name has its own.
        if "length" in settings.rewards and not any("length" in step.metrics for step in steps):
            parts["length"] = -sum(len(step.ac.tokens) for step in steps) / max_tokens
            final += settings.rewards["length"] * parts["length"]
        if settings.truncation == "penalty":
            share = 1.0 if is_cut(trajectory) else max((len(step.ac.tokens) for step in steps), default=0) / max_tokens
            parts["overlong"] = -max(0.0, share - _FREE_SHARE) / (1 - _FREE_SHARE)
            final += parts["overlong"]
        elif settings.truncation == "zero" and is_cut(trajectory):
            final = -sum(step.reward for step in steps)
        rewards_G.append(final)
        metrics_G.append(metrics | parts)
    return replace(played, final_rewards_G=rewards_G, metrics_G=metrics_G)


def is_cut(trajectory: Trajectory) -> bool:
    return trajectory.out_of_budget or any(step.ac.stop_reason == "length" for step in trajectory.transitions)
