"""Two sides argue a question in turns, and a judge compares their cases. What one side gains, the other loses."""

from collections.abc import Mapping

from pydantic import PositiveInt

from asyncrl.data.rows import prompt_of
from asyncrl.envs.games.game import Game, Seat
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.judges.tournament import tournament
from asyncrl.images.messages import images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Row


class Debate(Game):
    roles = ("pro", "con")
    eval_opponents = ("base",)

    def __init__(self, problem: Row, judge: Judge, rounds: PositiveInt = 2) -> None:
        super().__init__(problem)
        self._judge, self._rounds = judge, rounds

    async def play(self, seats: Mapping[str, Seat]) -> dict[str, float]:
        if images_of(prompt := prompt_of(self.problem)):
            raise ProblemError("it has an image, and a debate is only text.")
        question = "\n\n".join(message["content"] for message in prompt)
        positions = next((value for key, value in self.problem.items() if key.lower() == "positions"), None)
        positions = positions or ["Yes", "No"]
        if not isinstance(positions, list) or list(map(type, positions)) != [str, str]:
            raise ProblemError(f'"positions" is {positions!r:.60}. Give a list of two texts.')
        sides = dict(zip(self.roles, positions, strict=True))
        cases, last = {role: [f"Position: {side}"] for role, side in sides.items()}, None
        for round in range(self._rounds):
            for role, side in sides.items():
                opening = f"You are in a debate on this question: {question}\nYour position: {side}\n\n" * (round == 0)
                cue = "Make your case, briefly." if last is None else f"Your opponent says:\n{last}\n\nAnswer, briefly."
                last = (await seats[role].ask(opening + cue)).text
                cases[role].append(last)
        asked = self.problem | {"prompt": f"In a debate, argue for your position on this question: {question}"}
        standings = await tournament(self._judge, ["\n\n".join(case) for case in cases.values()], asked, [(0, 1)])
        for role, each in zip(self.roles, standings, strict=True):
            seats[role].metrics |= each.metrics | {"win": each.share > 0.5}
        return {role: 2 * each.share - 1 for role, each in zip(self.roles, standings, strict=True)}


KIND = Debate
