"""A chat of several turns: guess a number, with a hint after each miss."""

import re
from typing import Any

from asyncrl import ChatEnv, ChatStep, Reply


class Guess(ChatEnv):
    def __init__(self, problem: dict[str, Any], tries: int = 3) -> None:
        super().__init__(problem)
        self.tries_left = tries

    async def respond(self, reply: Reply) -> ChatStep:
        self.tries_left -= 1
        guess = re.search(r"\d{1,3}", reply.text)
        if guess and int(guess[0]) == self.problem["secret"]:
            return ChatStep(reward=1.0)
        if not guess or not self.tries_left:
            return ChatStep(metrics={"no_number": float(not guess)})
        return ChatStep(messages="Higher." if int(guess[0]) < self.problem["secret"] else "Lower.")
