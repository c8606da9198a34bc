"""Playing one group of episodes against a policy."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from asyncrl.envs.tokens import Env, EnvGroupBuilder, StepResult
from asyncrl.errors import UserError, as_ordinary
from asyncrl.types import Completion, Metrics, ModelInput, StopCondition, Trajectory, TrajectoryGroup, Transition

Policy: TypeAlias = Callable[[int, int, ModelInput, StopCondition], Awaitable[Completion]]
"""From the episode's and the turn's numbers, an observation and its stop condition, to a reply."""

_CLEANUP_SECONDS = 60
_MAX_NUMBER = 1e30  # advantages are float32


@asynccontextmanager
async def _contained() -> AsyncIterator[None]:
    """From the user's code, an exit would end the worker, and a stray cancellation would strand the lease."""
    try:
        yield
    except (SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        raise as_ordinary(error) from None


@_contained()
async def play_group(builder: EnvGroupBuilder, policy: Policy, context: int) -> tuple[TrajectoryGroup, Sequence[Env]]:
    """One episode's failure cancels the others, which may be waiting for it."""
    try:
        envs = await builder.make_envs()
        if not envs:
            raise UserError("make_envs() returned no environments. Return at least one.")
        async with asyncio.TaskGroup() as tasks:
            episodes = [tasks.create_task(_play(env, number, policy, context)) for number, env in enumerate(envs)]
        trajectories_G = [episode.result() for episode in episodes]
        scores_G = await builder.compute_group_rewards(trajectories_G, envs)
        if len(scores_G) != len(envs) or not all(isinstance(score, tuple | list) for score in scores_G):
            raise UserError(
                f"compute_group_rewards() must return a (reward, metrics) for each of {len(envs)} episodes."
            )
        rewards_G, metrics_G = [_reward(r) for r, _ in scores_G], [_metrics(m) for _, m in scores_G]
        return TrajectoryGroup(trajectories_G, rewards_G, metrics_G), envs
    finally:
        async with asyncio.timeout(_CLEANUP_SECONDS):
            await builder.cleanup()


@_contained()
async def _play(env: Env, number: int, policy: Policy, context: int) -> Trajectory:
    transitions: list[Transition] = []
    observation, stop = await env.initial_observation()
    while True:
        if not isinstance(observation, ModelInput):
            raise UserError(f"an observation is {observation!r:.80}. Use ModelInput.from_ints(tokens).")
        action = await policy(number, len(transitions), observation, [stop] if isinstance(stop, str) else stop)
        step = await env.step(list(action.tokens), extra={"stop_reason": action.stop_reason})
        if not isinstance(step, StepResult):
            raise UserError(f"step() returned {step!r:.80}. Return a StepResult.")
        metrics = _metrics(step.metrics)
        full = not step.episode_done and getattr(step.next_observation, "length", 0) >= context
        if full:
            metrics["context_full"] = 1.0
        done = step.episode_done or full
        transitions.append(Transition(observation, action, _reward(step.reward), done, metrics, step.logs))
        observation, stop = step.next_observation, step.next_stop_condition
        if done:
            return Trajectory(transitions, observation)


def _reward(value: Any) -> float:
    number = _number(value)
    if not abs(number) < _MAX_NUMBER:
        raise UserError(
            f"the reward is {value!r:.80}. Return a finite number, or raise ProblemError if the row is at fault."
        )
    return number


def _metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Metrics are only reported, so one that is not a finite number is left out and fails nothing."""
    numbers = {str(name): _number(value) for name, value in metrics.items()}
    return {name: number for name, number in numbers.items() if abs(number) < _MAX_NUMBER}


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
