"""The first thing that the policy would be asked, found without a model."""

import asyncio
from typing import Any

from asyncrl.envs.budget import Budget
from asyncrl.envs.games.group import GameGroup
from asyncrl.envs.tokens import EnvGroupBuilder
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.types import ModelInput


async def opening(builder: EnvGroupBuilder, budget: Budget) -> ModelInput:
    if isinstance(builder, GameGroup):
        return await _of_game(builder, budget)
    try:
        async with asyncio.TaskGroup() as tasks:
            # Players wait for each other, and any of them may be the one to open.
            openings = []
            for env in await builder.make_envs():
                openings.append(tasks.create_task(env.initial_observation()))
                await asyncio.sleep(0)
                if openings[-1].done():
                    break
            done, waiting = await asyncio.wait(openings, return_when=asyncio.FIRST_COMPLETED)
            for each in waiting:
                each.cancel()
        return min(done, key=openings.index).result()[0]
    finally:
        await builder.cleanup()


async def _of_game(group: GameGroup, budget: Budget) -> ModelInput:
    asked = asyncio.Queue[ModelInput]()

    async def policy(episode: int, turn: int, observation: ModelInput, *_: Any) -> Any:
        asked.put_nowait(observation)
        await asyncio.Event().wait()

    if not isinstance(observation := await first_of(asked.get(), group.open(policy, budget)), ModelInput):
        raise UserError("the game ends without asking any player.")
    return observation
