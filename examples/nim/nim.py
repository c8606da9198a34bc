"""A game for two players. They take turns to remove one or two stones, and whoever takes the last one wins."""

from collections.abc import Mapping

from asyncrl import Game, Seat


class Nim(Game):
    roles = ("first", "second")

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        self.stones = 4 + self.problem["number"] % 4
        turn_order = list(self.roles)
        while True:
            mover, other = turn_order
            reply = await seats[mover].ask(f"{self.stones} stones are left, and the last wins. Do you take 1 or 2?")
            taken = reply.text.strip()[:1]
            if taken not in ("1", "2"):
                return {mover: -2, other: 0}
            self.stones -= int(taken)
            if self.stones <= 0:
                return {mover: 1, other: -1}
            turn_order.reverse()


def perfect(game: Nim) -> str:
    """Leaves a multiple of three stones, which wins. If that is impossible, it moves at random."""
    return str(game.stones % 3 or game.random.choice([1, 2]))
