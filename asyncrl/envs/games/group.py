"""A group of games on one row. Each seat that the policy held is an episode."""

import asyncio
import copy
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from asyncrl.envs.aux_models.provider import ChatModel
from asyncrl.envs.budget import Budget
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.games.game import Game, Seat
from asyncrl.envs.games.lineups import SELF, Lineup, lineups
from asyncrl.envs.games.seats import OtherSeat, PolicySeat, scripted
from asyncrl.envs.play import Policy, SelfPlaying, contained
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from asyncrl.types import Metrics, ModelInput, Row, Trajectory, TrajectoryGroup


@dataclass(frozen=True)
class _Episode:
    trajectory: Trajectory
    reward: float
    metrics: Metrics
    role: str


@dataclass(frozen=True)
class GameGroup(SelfPlaying):
    problem: Row
    size: int  # games for each lineup
    make: Callable[[Row], Game]
    code: EnvCode
    speakers: Mapping[str, ChatModel]
    renderer: Renderer
    held_out: bool
    seed: str

    def lineups(self) -> list[Lineup]:
        game, settings = self._new_game(), self.code.settings
        opponents: Sequence[str] = settings.opponents
        if self.held_out:  # the game's own choice needs free seats
            opponents = settings.eval_opponents or (() if settings.seats else game.eval_opponents) or opponents
        return lineups(game.roles, settings.seats, opponents, [*self.speakers, *self._scripts(game)])

    async def play(self, policy: Policy, budget: Budget) -> tuple[TrajectoryGroup, list[str]]:
        numbers = count()
        async with asyncio.TaskGroup() as tasks:  # one game's failure ends the others
            tables = enumerate(lineup for lineup in self.lineups() for _ in range(self.size))
            games = [tasks.create_task(self._game(lineup, n, policy, numbers, budget)) for n, lineup in tables]
        episodes = [episode for game in games for episode in game.result()]
        played = TrajectoryGroup(
            [each.trajectory for each in episodes], [each.reward for each in episodes], [e.metrics for e in episodes]
        )
        return played, [episode.role for episode in episodes]

    async def open(self, policy: Policy, budget: Budget) -> None:
        """The policy holds every seat, so that no other player is needed."""
        roles = self.lineups()[0].holders
        await self._game(Lineup(dict.fromkeys(roles, SELF), SELF), 0, policy, count(), budget)

    @contained()
    async def _game(
        self, lineup: Lineup, number: int, policy: Policy, numbers: Iterator[int], budget: Budget
    ) -> list[_Episode]:
        game = self._new_game()
        game.random = random.Random(json.dumps([self.seed, number]))
        seats = {
            role: PolicySeat(policy, next(numbers), self.renderer, budget)
            if lineup.holders[role] == SELF
            else self._other_seat(game, role, lineup.holders[role], random.Random(f"{self.seed}/{number}/{role}"))
            for role in game.roles
        }
        try:
            rewards = _rewards(await game.play(dict(seats)), game.roles)
        finally:
            for seat in seats.values():
                seat._leave()
        episodes = []
        for role, seat in seats.items():
            if isinstance(seat, PolicySeat):  # also without a turn, or only the policy's forfeits would be counted
                last = [replace(step, episode_done=True, logs={"game": number + 1}) for step in seat.transitions[-1:]]
                steps = [*seat.transitions[:-1], *last]
                metrics = as_metrics(seat.metrics) | ({} if lineup.opponent == SELF else {"reward": rewards[role]})
                named = {lineup.metric(name): value for name, value in metrics.items()}
                trajectory = Trajectory(steps, ModelInput(), out_of_budget=seat.silences > 0, excluded=not steps)
                episodes.append(_Episode(trajectory, rewards[role], named, lineup.label(role)))
        return episodes

    def _new_game(self) -> Game:
        game = self.make(row := copy.deepcopy(self.problem))
        game.problem = getattr(game, "problem", row)  # its constructor need not call Game's
        return game

    def _scripts(self, game: Game) -> dict[str, Callable[..., Any]]:
        return {**game.scripts, **{name: kind.target for name, kind in self.code.named.items()}}

    def _other_seat(self, game: Game, role: str, name: str, chance: random.Random) -> Seat:
        if speaker := self.speakers.get(name):
            return OtherSeat(lambda messages: speaker.reply(messages, chance.getrandbits(56)))
        return OtherSeat(partial(scripted, self._scripts(game)[name], game, role))


def _rewards(result: Any, roles: Sequence[str]) -> dict[str, float]:
    if isinstance(result, list | tuple):
        raise UserError(f"play() returned {result!r:.80}. Return a dict with a reward for each role, or one number.")
    if not isinstance(result, Mapping):
        return dict.fromkeys(roles, as_reward(result))
    if result.keys() != set(roles):
        raise UserError(f"play() returned rewards for {list(result)}. Return one for each of {list(roles)}.")
    return {role: as_reward(reward) for role, reward in result.items()}
