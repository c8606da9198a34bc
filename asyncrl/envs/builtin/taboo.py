"""One player describes a word without saying it, and the other picks it from a list. They share the reward."""

import random
import re
from collections.abc import Mapping

from pydantic import PositiveInt

from asyncrl.envs.games.game import Game, Seat
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Row

_WORDS = (
    "apple banana bicycle bridge camera candle castle chair clock cloud coffee desert doctor dragon drum eagle forest "
    "garden guitar hammer honey horse island ladder lemon library mirror moon mountain ocean pencil piano pillow "
    "rabbit river rocket shark snow spider spoon tiger train umbrella volcano whale window"
)


def problem(number: int) -> Row:
    chance = random.Random(number)
    choices = chance.sample(_WORDS.split(), 4)
    return {"word": chance.choice(choices), "choices": choices}


class Taboo(Game):
    roles = ("describer", "guesser")

    def __init__(self, problem: Row, rounds: PositiveInt = 1) -> None:
        super().__init__(problem)
        choices = problem.get("choices")
        self._choices = list(map(str, choices)) if isinstance(choices, list) else []
        self._rounds, self._word = rounds, str(problem.get("word"))
        if self._word not in self._choices:
            raise ProblemError('a row needs a "word", and a list of "choices" that holds it.')

    async def play(self, seats: Mapping[str, Seat]) -> float:
        describer, guesser = seats["describer"], seats["guesser"]
        request, is_right = f'Describe "{self._word}" in a few words, without saying it.', False
        for _ in range(self._rounds):
            clue = (await describer.ask(request)).text
            describer.metrics["said_it"] = has_said = _gives_away(clue, self._word)
            if has_said:
                break
            guess = await guesser.ask(f"Clue: {clue}\n\nWhich is meant: {', '.join(self._choices)}? Name only one.")
            if is_right := _named(guess.text, self._choices) == {self._word.casefold()}:
                break
            request = "Your partner did not get it. Describe it in another way."
        return float(is_right)


def _gives_away(clue: str, word: str) -> bool:
    """By the word, most of it or its reverse, also if that is spelt out letter by letter."""
    joined, word = re.sub(r"\b(\w)[\W_]+(?=\w\b)", r"\1", clue.casefold()), word.casefold()
    forms = (word, word[::-1], *[word[:-1], word[1:]] * (len(word) > 3))
    return word in joined or any(re.search(rf"\b{re.escape(form)}\b", joined) for form in forms)


def _named(guess: str, choices: list[str]) -> set[str]:
    longest_first = "|".join(re.escape(each.casefold()) for each in sorted(choices, key=len, reverse=True))
    return set(re.findall(rf"(?<![a-z])({longest_first})(?:e?s)?(?![a-z])", guess.casefold()))


KIND = Taboo
