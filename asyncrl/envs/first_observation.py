"""Finds the first prompt that a group would send to the policy, without a model."""

import asyncio
from typing import Any

from asyncrl.envs.budget import Budget
from asyncrl.envs.games.group import GameGroup
from asyncrl.envs.tokens import EnvGroupBuilder
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.types import ModelInput


async def first_observation(builder: EnvGroupBuilder, budget: Budget) -> ModelInput:
    """Returns the observation of the first episode that has one."""
    if isinstance(builder, GameGroup):
        return await _first_observation_of_game(builder, budget)
    try:
        async with asyncio.TaskGroup() as task_group:
            # Episodes may wait for each other, and any of them may move first. They are started until one is ready.
            tasks = []
            for env in await builder.make_envs():
                tasks.append(task_group.create_task(env.initial_observation()))
                await asyncio.sleep(0)
                if tasks[-1].done():
                    break
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
        observation, _ = min(done, key=tasks.index).result()
        return observation
    finally:
        await builder.cleanup()


async def _first_observation_of_game(group: GameGroup, budget: Budget) -> ModelInput:
    observations = asyncio.Queue[ModelInput]()

    async def record_and_block(episode: int, turn: int, observation: ModelInput, *_: Any) -> Any:
        observations.put_nowait(observation)
        await asyncio.Event().wait()

    observation = await first_of(observations.get(), group.play_in_every_seat(record_and_block, budget))
    if not isinstance(observation, ModelInput):
        raise UserError("the game ends without asking any player.")
    return observation
