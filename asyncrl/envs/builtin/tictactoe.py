"""Tic-tac-toe. A win gives 1 and a loss -1. An illegal move ends the game, and only its player gets -2."""

import re
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType

from asyncrl.envs.games.game import Game, Seat

_RULES = "Play tic-tac-toe. Reply with the number of a free square."
_WINNING_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_OPPONENT = {"X": "O", "O": "X"}
_ILLEGAL_REWARD = -2.0  # It is below a loss, or a player who is losing might as well move illegally.


def random_move(game: "TicTacToe") -> str:
    """Returns any free square."""
    return game.random.choice(_free_squares(game.board))


def perfect_move(game: "TicTacToe", role: str) -> str:
    """Returns one of the best moves at random, so that games against this player differ."""
    values = {square: _minimax(game.board.replace(square, role), role) for square in _free_squares(game.board)}
    best = max(values.values())
    return game.random.choice([square for square, value in values.items() if value == best])


class TicTacToe(Game):
    """One game. A player sees only the current board, and none of its earlier turns."""

    roles = ("X", "O")
    scripts = MappingProxyType({"random": random_move, "perfect": perfect_move})
    eval_opponents = ("random", "perfect")
    board = "123456789"  # A free square shows its number.

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        rewards = await self._play_moves(seats)
        is_draw = not any(rewards.values())
        for role, reward in rewards.items():
            seats[role].metrics |= {
                "win": float(reward == 1),
                "draw": float(is_draw),
                "loss": float(reward == -1),
                "illegal": float(reward == _ILLEGAL_REWARD),
                "legal_moves": self.board.count(role),
            }
        return rewards

    async def _play_moves(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        role = "X"
        while _free_squares(self.board):
            square = await self._ask_for_square(seats[role], role)
            if square is None:
                return {role: _ILLEGAL_REWARD, _OPPONENT[role]: 0.0}
            self.board = self.board.replace(square, role)
            if _is_won(self.board):
                return {role: 1.0, _OPPONENT[role]: -1.0}
            role = _OPPONENT[role]
        return {"X": 0.0, "O": 0.0}

    async def _ask_for_square(self, seat: Seat, role: str) -> str | None:
        """Returns the square that the player names, or None if its move is illegal."""
        grid = "\n".join(" ".join(self.board[start : start + 3]) for start in (0, 3, 6))
        messages = [{"role": "system", "content": _RULES}, {"role": "user", "content": f"You are {role}.\n{grid}"}]
        reply = await seat.ask(messages, fresh=True)
        numbers: set[str] = set(re.findall(r"\d+", reply.text))
        if len(numbers) != 1:  # Otherwise echoing the board would always be a legal move.
            return None
        square = numbers.pop()
        return square if square in _free_squares(self.board) else None


def _free_squares(board: str) -> list[str]:
    return [square for square in board if square.isdigit()]


def _is_won(board: str) -> bool:
    return any(board[a] == board[b] == board[c] for a, b, c in _WINNING_LINES)


@cache
def _minimax(board: str, last_mover: str) -> int:
    """Returns the board's value to the player who has just moved, if both play perfectly from here."""
    if _is_won(board):
        return 1
    opponent = _OPPONENT[last_mover]
    values = [_minimax(board.replace(square, opponent), opponent) for square in _free_squares(board)]
    return -max(values, default=0)


KIND = TicTacToe
