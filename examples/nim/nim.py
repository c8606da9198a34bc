"""A game of two: each takes one or two stones, and whoever takes the last one wins."""

from collections.abc import Mapping
from itertools import cycle

from asyncrl import Game, Seat


class Nim(Game):
    roles = ("first", "second")

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        self.stones, turns = 4 + self.problem["number"] % 4, cycle([self.roles, self.roles[::-1]])
        while True:
            mover, other = next(turns)
            reply = await seats[mover].ask(f"{self.stones} stones are left, and the last wins. Do you take 1 or 2?")
            if (taken := reply.text.strip()[:1]) not in ("1", "2"):
                return {mover: -2, other: 0}
            self.stones -= int(taken)
            if self.stones <= 0:
                return {mover: 1, other: -1}


def perfect(game: Nim) -> str:
    return str(game.stones % 3 or game.random.choice([1, 2]))
