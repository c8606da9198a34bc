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

_FORFEIT = -1.0


def problem(number: int) -> Row:
    return {"seed": number}


async def setup(game: str, player_count: PositiveInt = 2, args: dict[str, Any] | None = None) -> None:
    """Some games download what they need, which must not happen on the event loop."""
    await asyncio.to_thread(_begun, game, player_count, args, None)


class TextArena(Game):
    def __init__(self, problem: Row, game: str, player_count: PositiveInt = 2, args: dict[str, Any] | None = None):
        super().__init__(problem)
        self._settings = game, player_count, args
        self.roles = [f"player{number}" for number in range(player_count)]
        self.eval_opponents = ["base"] * (player_count > 1)

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, Any]:
        with _as_global(random.Random()):  # a group's games have the same deal, and then each its own luck
            env = _begun(*self._settings, self.problem.get("seed", zlib.crc32(repr(self.problem).encode())))
        shown, is_done = dict.fromkeys(self.roles, ""), False
        while not is_done:
            number, view = env.get_observation()
            if not isinstance(view, str):
                raise UserError('this game shows its players no text. Name it without "-raw".')
            role = self.roles[number]
            # A view that holds the whole history is told only in its new part, so that the episode is one sequence.
            news = view.removeprefix(shown[role]) if view.startswith(shown[role]) else ""
            reply = await seats[role].ask(news.strip() or view.strip(), fresh=not news.strip())
            if reply == Reply("", truncated=True):  # its budget is spent, and some games would ask for ever
                return {each: _FORFEIT * (each == role) for each in self.roles}
            shown[role] = view
            with _as_global(self.random):
                is_done, _ = env.step(reply.text)
        rewards, details = env.close()
        for number, role in enumerate(self.roles):
            seats[role].metrics["illegal"] = bool(details[number].get("invalid_move"))
        # For an invalid move, some games give its reason in the reward's place.
        found = {role: (rewards or {}).get(number) for number, role in enumerate(self.roles)}
        return {role: _FORFEIT if isinstance(reward, str) else reward for role, reward in found.items()}


def _begun(game: str, player_count: int, args: Mapping[str, Any] | None, seed: int | None) -> Any:
    try:
        library = importlib.import_module("textarena")
    except ModuleNotFoundError:
        raise UserError("kind \"textarena\" needs an extra. In asyncrl's folder: pip install '.[textarena]'") from None
    if game not in (known := library.envs.registration.ENV_REGISTRY):
        raise UserError(f'TextArena has no game "{game}". {suggestion(game, known)[:200]}')
    try:
        env = library.make(game, **(args or {}))
        env.reset(num_players=player_count, seed=seed)
    except Exception as error:
        is_ours = isinstance(error, AssertionError | ValueError | TypeError)
        advice = "Check player_count and args." if is_ours else "The fault is TextArena's. Choose another game."
        advice = "It needs a later Python." if isinstance(error, SyntaxError) else advice
        raise UserError(f"{game} cannot begin ({first_line(error)}). {advice}") from None
    return env


@contextmanager
def _as_global(chance: random.Random) -> Iterator[None]:
    """TextArena seeds and draws from the global generator, which every game and environment here would share."""
    theirs = random.getstate()
    random.setstate(chance.getstate())
    try:
        yield
    finally:
        chance.setstate(random.getstate())
        random.setstate(theirs)


KIND = TextArena
