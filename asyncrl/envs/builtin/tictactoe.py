"""Tic-tac-toe. A win gives 1 and a loss -1. A move that is not legal ends the game, and costs its player alone 2."""

import re
from collections.abc import Mapping
from functools import cache
from itertools import cycle
from types import MappingProxyType

from asyncrl.envs.games.game import Game, Seat

_RULES = "Play tic-tac-toe. Reply with the number of a free square."
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_OTHER = {"X": "O", "O": "X"}
_ILLEGAL = -2.0  # below a loss, or a player who is losing might as well


def random_move(game: "TicTacToe") -> str:
    return game.random.choice(_free(game.board))


def perfect_move(game: "TicTacToe", role: str) -> str:
    """Any of the best, so that games against it differ."""
    values = {square: _value(game.board.replace(square, role), role) for square in _free(game.board)}
    return game.random.choice([square for square, value in values.items() if value == max(values.values())])


class TicTacToe(Game):
    roles = ("X", "O")
    scripts = MappingProxyType({"random": random_move, "perfect": perfect_move})
    eval_opponents = ("random", "perfect")
    board = "123456789"  # a free square shows its number

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        rewards, turns = {"X": 0.0, "O": 0.0}, cycle(self.roles)
        while _free(self.board) and not any(rewards.values()):
            role = next(turns)
            rows = "\n".join(" ".join(self.board[start : start + 3]) for start in (0, 3, 6))
            view = [{"role": "system", "content": _RULES}, {"role": "user", "content": f"You are {role}.\n{rows}"}]
            numbers = list(set(re.findall(r"\d+", (await seats[role].ask(view, fresh=True)).text)))
            if len(numbers) != 1 or numbers[0] not in _free(self.board):  # or echoing the board would always be legal
                rewards[role] = _ILLEGAL
            elif _is_won(board := self.board.replace(numbers[0], role)):
                self.board, rewards = board, {role: 1.0, _OTHER[role]: -1.0}
            else:
                self.board = board
        is_drawn = not any(rewards.values())
        for role, reward in rewards.items():
            seats[role].metrics |= {"win": reward == 1, "draw": is_drawn, "loss": reward == -1}
            seats[role].metrics |= {"illegal": reward == _ILLEGAL, "legal_moves": self.board.count(role)}
        return rewards


def _free(board: str) -> list[str]:
    return [square for square in board if square.isdigit()]


def _is_won(board: str) -> bool:
    return any(board[a] == board[b] == board[c] for a, b, c in _LINES)


@cache
def _value(board: str, moved: str) -> int:
    """To the player who has just moved, if both play perfectly from here."""
    if _is_won(board):
        return 1
    other = _OTHER[moved]
    return -max((_value(board.replace(square, other), other) for square in _free(board)), default=0)


KIND = TicTacToe
