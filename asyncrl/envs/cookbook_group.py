"""Rolls out a Tinker Cookbook group with the Cookbook's own `do_group_rollout`, and converts the result."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.rollouts import do_group_rollout

from asyncrl.envs.budget import Budget
from asyncrl.envs.play import CustomRolloutGroup, Policy
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.envs.tokens import Env
from asyncrl.model_input import as_model_input
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Completion, ModelInput, Row, StopCondition, Trajectory, TrajectoryGroup, Transition


@dataclass
class _SampledAction(TokensWithLogprobs):  # type: ignore[misc]
    """A Cookbook action that carries the sampled completion, with its policy versions, through the Cookbook's code."""

    completion: Completion | None = None
    observation: ModelInput | None = None


class CookbookGroup(CustomRolloutGroup):
    """Wraps one of the Cookbook's `EnvGroupBuilder`s."""

    def __init__(self, cookbook_builder: Any) -> None:
        self._builder = cookbook_builder

    @property
    def problem(self) -> Row:
        """The builder's attributes, and the arguments of its `env_thunk`, where most builders keep their problem."""
        row = dict(getattr(self._builder, "__dict__", {}))
        thunk = row.get("env_thunk")
        for position, argument in enumerate(getattr(thunk, "args", ())):
            row[f"argument {position}"] = argument
        row.update(getattr(thunk, "keywords", {}))
        return row

    async def make_envs(self) -> Sequence[Env]:
        return list(await self._builder.make_envs())

    async def cleanup(self) -> None:
        await self._builder.cleanup()

    def logging_tags(self) -> list[str]:
        return list(self._builder.logging_tags())

    async def play(self, policy: Policy, budget: Budget) -> tuple[TrajectoryGroup, list[str]]:
        # The Cookbook runs each episode in its own task. Episodes are numbered in the order of their first turns.
        turns_by_task = Counter[Any]()

        async def complete(prompt: Any, stop: StopCondition, *, max_tokens: int | None = None) -> _SampledAction:
            task = asyncio.current_task()
            turn = turns_by_task[task]
            turns_by_task[task] += 1
            episode = list(turns_by_task).index(task)
            observation = await budget.images.measure_async(as_model_input(prompt))
            completion = await policy(episode, turn, observation, stop, max_tokens)
            return _SampledAction(
                list(completion.tokens),
                list(completion.logprobs),
                completion.stop_reason,
                completion=completion,
                observation=observation,
            )

        try:
            group = convert_group(await do_group_rollout(self._builder, complete))
            roles_G = [""] * len(group.trajectories_G)
            return group, roles_G
        finally:
            # When one episode fails, the Cookbook leaves the others running.
            for task in turns_by_task.keys() - {asyncio.current_task()}:
                task.cancel()


def convert_group(group: Any) -> TrajectoryGroup:
    """Converts a Cookbook `TrajectoryGroup`.

    A step without sampled tokens is dropped, and its reward moves to the episode's final reward. An episode in which
    the model never had a turn is left out.
    """
    trajectories_G = []
    rewards_G = []
    metrics_G = []
    episodes = zip(group.trajectories_G, group.final_rewards_G, group.metrics_G, strict=True)
    for trajectory, final_reward, metrics in episodes:
        steps = [_convert_transition(step) for step in trajectory.transitions if step.ac.tokens]
        if not steps:
            continue
        dropped_reward = sum(step.reward for step in trajectory.transitions if not step.ac.tokens)
        trajectories_G.append(Trajectory(steps, ModelInput()))
        rewards_G.append(as_reward(final_reward + dropped_reward))
        metrics_G.append(as_metrics(metrics))
    if not trajectories_G:
        raise ProblemError("the model had no turn in any episode.")
    return TrajectoryGroup(trajectories_G, rewards_G, metrics_G)


def _convert_transition(step: Any) -> Transition:
    observation = step.ac.observation or as_model_input(step.ob)
    metrics = as_metrics(step.metrics)
    is_masked = metrics.get("parse_error_masked", 0) >= 1
    reward = as_reward(step.reward)
    return Transition(observation, step.ac.completion, reward, step.episode_done, metrics, step.logs, is_masked)
