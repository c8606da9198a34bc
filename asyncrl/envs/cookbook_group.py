"""One of the Tinker Cookbook's groups, played by its `do_group_rollout` and turned into ours."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.rollouts import do_group_rollout

from asyncrl.envs.budget import Budget
from asyncrl.envs.play import Policy, SelfPlaying
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.envs.tokens import Env
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import (
    Completion,
    ModelInput,
    Row,
    StopCondition,
    Trajectory,
    TrajectoryGroup,
    Transition,
    as_model_input,
)


@dataclass
class _Sampled(TokensWithLogprobs):  # type: ignore[misc]
    """It carries the reply as it was sampled, with its versions, through their code."""

    completion: Completion | None = None
    seen: ModelInput | None = None


class CookbookGroup(SelfPlaying):
    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    @property
    def problem(self) -> Row:
        """Their builders mostly hold a problem as the arguments of a partial."""
        row = dict(getattr(self.theirs, "__dict__", {}))
        thunk = row.get("env_thunk")
        return (
            row
            | {f"argument {n}": each for n, each in enumerate(getattr(thunk, "args", ()))}
            | getattr(thunk, "keywords", {})
        )

    async def make_envs(self) -> Sequence[Env]:
        return list(await self.theirs.make_envs())

    async def cleanup(self) -> None:
        await self.theirs.cleanup()

    def logging_tags(self) -> list[str]:
        return list(self.theirs.logging_tags())

    async def play(self, policy: Policy, budget: Budget) -> tuple[TrajectoryGroup, list[str]]:
        turns = Counter[Any]()  # of each episode's task

        async def complete(prompt: Any, stop: StopCondition, *, max_tokens: int | None = None) -> _Sampled:
            turns[task := asyncio.current_task()] += 1
            observation = await budget.images.measuring(as_model_input(prompt))
            reply = await policy(list(turns).index(task), turns[task] - 1, observation, stop, max_tokens)
            return _Sampled(
                list(reply.tokens), list(reply.logprobs), reply.stop_reason, completion=reply, seen=observation
            )

        try:
            played = converted(await do_group_rollout(self.theirs, complete))
            return played, [""] * len(played.trajectories_G)
        finally:
            for task in turns.keys() - {asyncio.current_task()}:  # they leave the others running when one fails
                task.cancel()


def converted(group: Any) -> TrajectoryGroup:
    """An episode in which the model never had a turn is left out."""
    trajectories_G, rewards_G, metrics_G = [], [], []
    for trajectory, final, metrics in zip(group.trajectories_G, group.final_rewards_G, group.metrics_G, strict=True):
        if steps := [_transition(step) for step in trajectory.transitions if step.ac.tokens]:
            trajectories_G.append(Trajectory(steps, ModelInput()))
            rewards_G.append(
                as_reward(final + sum(step.reward for step in trajectory.transitions if not step.ac.tokens))
            )
            metrics_G.append(as_metrics(metrics))
    if not trajectories_G:
        raise ProblemError("the model had no turn in any episode.")
    return TrajectoryGroup(trajectories_G, rewards_G, metrics_G)


def _transition(step: Any) -> Transition:
    observation, metrics = step.ac.seen or as_model_input(step.ob), as_metrics(step.metrics)
    is_masked = metrics.get("parse_error_masked", 0) >= 1
    reward = as_reward(step.reward)
    return Transition(observation, step.ac.completion, reward, step.episode_done, metrics, step.logs, is_masked)
