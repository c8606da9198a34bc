"""TextArena's games, with their own observations and rewards."""

import asyncio
import importlib
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import PositiveInt

from asyncrl.envs.games.game import Game, Seat
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError, first_line, suggestion
from asyncrl.types import Row

_FORFEIT_REWARD = -1.0


def problem(number: int) -> Row:
    """Returns a row with the seed of the game's starting state."""
    return {"seed": number}


async def setup(game: str, player_count: PositiveInt = 2, args: dict[str, Any] | None = None) -> None:
    """Starts one game in a thread. Some games download what they need, which must not happen on the event loop."""
    await asyncio.to_thread(_start_game, game, player_count, args, None)


class TextArena(Game):
    """One game of the TextArena environment that `game` names."""

    def __init__(self, problem: Row, game: str, player_count: PositiveInt = 2, args: dict[str, Any] | None = None):
        super().__init__(problem)
        self.roles = [f"player{number}" for number in range(player_count)]
        self.eval_opponents = ["base"] if player_count > 1 else []
        self._game_name = game
        self._player_count = player_count
        self._args = args

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, Any]:
        # A group's games share a seed, and so a starting state. After that, each draws from its own generator.
        seed = self.problem.get("seed", zlib.crc32(repr(self.problem).encode()))
        with _as_global_rng(random.Random()):
            env = _start_game(self._game_name, self._player_count, self._args, seed)
        last_observations = dict.fromkeys(self.roles, "")
        is_done = False
        while not is_done:
            player, observation = env.get_observation()
            if not isinstance(observation, str):
                raise UserError('this game shows its players no text. Name it without "-raw".')
            role = self.roles[player]
            reply = await _ask(seats[role], observation, last_observations[role])
            if reply == Reply("", truncated=True):  # The player's budget is spent, and some games would ask for ever.
                return dict.fromkeys(self.roles, 0.0) | {role: _FORFEIT_REWARD}
            last_observations[role] = observation
            with _as_global_rng(self.random):
                is_done, _ = env.step(reply.text)
        rewards_by_player, info = env.close()
        rewards = {}
        for player, role in enumerate(self.roles):
            seats[role].metrics["illegal"] = 1.0 if info[player].get("invalid_move") else 0.0
            reward = (rewards_by_player or {}).get(player)
            # After an invalid move, some games give the reason in place of the reward.
            rewards[role] = _FORFEIT_REWARD if isinstance(reward, str) else reward
        return rewards


async def _ask(seat: Seat, observation: str, last_observation: str) -> Reply:
    """Asks a player to move. An observation that extends the last is sent as its new part, to keep one sequence."""
    if observation.startswith(last_observation):
        new_part = observation.removeprefix(last_observation).strip()
        if new_part:
            return await seat.ask(new_part)
    return await seat.ask(observation.strip(), fresh=True)


def _start_game(game: str, player_count: int, args: Mapping[str, Any] | None, seed: int | None) -> Any:
    """Returns a TextArena environment that has been reset."""
    try:
        textarena = importlib.import_module("textarena")
    except ModuleNotFoundError:
        raise UserError("kind \"textarena\" needs an extra. In asyncrl's folder: pip install '.[textarena]'") from None
    known_games = textarena.envs.registration.ENV_REGISTRY
    if game not in known_games:
        raise UserError(f'TextArena has no game "{game}". {suggestion(game, known_games)[:200]}')
    try:
        env = textarena.make(game, **(args or {}))
        env.reset(num_players=player_count, seed=seed)
    except Exception as error:
        if isinstance(error, SyntaxError):
            advice = "It needs a later Python."
        elif isinstance(error, AssertionError | ValueError | TypeError):
            advice = "Check player_count and args."
        else:
            advice = "The fault is TextArena's. Choose another game."
        raise UserError(f"{game} cannot begin ({first_line(error)}). {advice}") from None
    return env


@contextmanager
def _as_global_rng(rng: random.Random) -> Iterator[None]:
    """Swaps `rng` in for the global generator, which TextArena seeds and draws from and all games would share."""
    global_state = random.getstate()
    random.setstate(rng.getstate())
    try:
        yield
    finally:
        rng.setstate(random.getstate())
        random.setstate(global_state)


KIND = TextArena
