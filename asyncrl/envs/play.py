"""Playing one group of episodes against a policy."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from asyncrl.envs.budget import Budget
from asyncrl.envs.chat import RenderedChat
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.envs.tokens import Env, EnvGroupBuilder, StepResult
from asyncrl.runtime.errors import UserError, as_ordinary
from asyncrl.types import Completion, ModelInput, StopCondition, Trajectory, TrajectoryGroup, Transition


class Policy(Protocol):
    async def __call__(
        self, episode: int, turn: int, observation: ModelInput, stop: StopCondition, max_tokens: int | None = None, /
    ) -> Completion:
        """`max_tokens` can only lower the environment's own limit."""


class SelfPlaying(EnvGroupBuilder):
    """One that has its own way to play, and to clean up."""

    async def make_envs(self) -> Sequence[Env]:
        return []

    @abstractmethod
    async def play(self, policy: Policy, budget: Budget) -> tuple[TrajectoryGroup, list[str]]: ...


_CLEANUP_SECONDS = 60


@asynccontextmanager
async def contained() -> AsyncIterator[None]:
    """From the user's code, an exit would end the worker, and a stray cancellation would strand the lease."""
    try:
        yield
    except (SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        raise as_ordinary(error) from None


@contained()
async def play_group(builder: EnvGroupBuilder, policy: Policy, budget: Budget) -> tuple[TrajectoryGroup, list[str]]:
    """Also gives each episode's role. One episode's failure cancels the others, which may be waiting for it."""
    if isinstance(builder, SelfPlaying):
        return await builder.play(policy, budget)
    try:
        envs = await builder.make_envs()
        if not envs:
            raise UserError("make_envs() returned no environments. Return at least one.")
        async with asyncio.TaskGroup() as tasks:
            episodes = [tasks.create_task(_play(env, number, policy, budget)) for number, env in enumerate(envs)]
        trajectories_G = [episode.result() for episode in episodes]
        scores_G = await builder.compute_group_rewards(trajectories_G, envs)
        if len(scores_G) != len(envs) or not all(isinstance(score, tuple | list) for score in scores_G):
            raise UserError(
                f"compute_group_rewards() must return a (reward, metrics) for each of {len(envs)} episodes."
            )
        rewards_G, metrics_G = [as_reward(r) for r, _ in scores_G], [as_metrics(m) for _, m in scores_G]
        marked_G = [replace(each, excluded=bool(env.excluded)) for each, env in zip(trajectories_G, envs, strict=True)]
        return TrajectoryGroup(marked_G, rewards_G, metrics_G), [env.role for env in envs]
    finally:
        async with asyncio.timeout(_CLEANUP_SECONDS):
            await builder.cleanup()


@contained()
async def _play(env: Env, number: int, policy: Policy, budget: Budget) -> Trajectory:
    transitions: list[Transition] = []
    observation, stop = await env.initial_observation()
    while True:
        if not isinstance(observation, ModelInput):
            raise UserError(f"an observation is {observation!r:.80}. Use ModelInput.from_ints(tokens).")
        observation = await budget.images.measuring(observation)
        if not (most := budget.next_reply(transitions, observation)):
            return Trajectory([*transitions[:-1], await _cut_short(env, transitions[-1])], observation, True)
        action = await policy(number, len(transitions), observation, [stop] if isinstance(stop, str) else stop, most)
        step = await env.step(list(action.tokens), extra={"stop_reason": action.stop_reason})
        if not isinstance(step, StepResult):
            raise UserError(f"step() returned {step!r:.80}. Return a StepResult.")
        reward, metrics = as_reward(step.reward), as_metrics(step.metrics)
        transitions.append(Transition(observation, action, reward, step.episode_done, metrics, step.logs))
        observation, stop = step.next_observation, step.next_stop_condition
        if step.episode_done:
            return Trajectory(transitions, observation)


async def _cut_short(env: Env, last: Transition) -> Transition:
    if isinstance(env, RenderedChat):
        end = await env.cut_short()
        last = replace(last, reward=last.reward + as_reward(end.reward), metrics=last.metrics | as_metrics(end.metrics))
    return replace(last, episode_done=True)
