"""Guess a number, with a hint after each miss. The reward is 1 for finding it, less a little for each miss."""

import re
from types import MappingProxyType
from typing import Annotated

from pydantic import Field, PositiveInt

from asyncrl.data.rows import whole_number
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Row

Highest = Annotated[int, Field(ge=2)]

_STRIDE = 2**31 - 1  # It is prime, so every secret comes once before any comes again.


def problem(number: int, highest: Highest = 100) -> Row:
    """Returns a row with a secret from 1 to `highest`."""
    return {"secret": 1 + number * _STRIDE % highest}


class GuessEnv(ChatEnv):
    """One game. By default there are just enough tries for a binary search."""

    unfinished = MappingProxyType({"correct": 0.0})

    def __init__(self, problem: Row, highest: Highest = 100, tries: PositiveInt | None = None) -> None:
        super().__init__(problem)
        self._highest = highest
        self._tries = tries or highest.bit_length()
        self._misses = 0
        self._secret = whole_number(problem, "secret")
        if not 1 <= self._secret <= highest:
            raise ProblemError(f"the secret {self._secret} is not from 1 to highest = {highest}.")

    async def start(self) -> str:
        return f"Guess my number, from 1 to {self._highest}, in {self._tries} tries. Reply with only a number."

    async def respond(self, reply: Reply) -> ChatStep:
        numbers = re.findall(r"\d{1,18}", reply.text)  # The length is limited, since int() refuses a huge number.
        guess = int(numbers[-1]) if numbers else None
        if guess == self._secret:
            return ChatStep(1 - 0.5 * self._misses / self._tries, metrics={"correct": 1.0})
        self._misses += 1
        if self._misses == self._tries:
            return ChatStep(metrics={"correct": 0.0})
        if guess is None:
            return ChatStep(messages="Reply with only a number.")
        return ChatStep(messages="Higher." if guess < self._secret else "Lower.")


KIND = GuessEnv
