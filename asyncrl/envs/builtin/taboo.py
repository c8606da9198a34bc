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
# A single letter, and the separators between it and the next single letter, as in "m-o-o-n".
_SPELT_LETTER = re.compile(r"\b(\w)[\W_]+(?=\w\b)")


def problem(number: int) -> Row:
    """Returns four choices, and the one of them that is to be described."""
    rng = random.Random(number)
    choices = rng.sample(_WORDS.split(), 4)
    return {"word": rng.choice(choices), "choices": choices}


class Taboo(Game):
    """One game, with up to `rounds` clues. The reward is 1 for a right guess, and 0 if a clue gives the word away."""

    roles = ("describer", "guesser")

    def __init__(self, problem: Row, rounds: PositiveInt = 1) -> None:
        super().__init__(problem)
        choices = problem.get("choices")
        self._choices = [str(choice) for choice in choices] if isinstance(choices, list) else []
        self._word = str(problem.get("word"))
        self._rounds = rounds
        if self._word not in self._choices:
            raise ProblemError('a row needs a "word", and a list of "choices" that holds it.')

    async def play(self, seats: Mapping[str, Seat]) -> float:
        describer = seats["describer"]
        guesser = seats["guesser"]
        request = f'Describe "{self._word}" in a few words, without saying it.'
        for _ in range(self._rounds):
            clue = await describer.ask(request)
            gave_it_away = _gives_away(clue.text, self._word)
            describer.metrics["said_it"] = float(gave_it_away)
            if gave_it_away:
                return 0.0
            guess = await guesser.ask(
                f"Clue: {clue.text}\n\nWhich is meant: {', '.join(self._choices)}? Name only one."
            )
            if _named_choices(guess.text, self._choices) == {self._word.casefold()}:
                return 1.0
            request = "Your partner did not get it. Describe it in another way."
        return 0.0


def _gives_away(clue: str, word: str) -> bool:
    """Returns whether the clue has the word, its reverse, or all of it but one end, even if spelt letter by letter."""
    clue = _SPELT_LETTER.sub(r"\1", clue.casefold())
    word = word.casefold()
    if word in clue:
        return True
    variants = [word[::-1]]
    if len(word) > 3:
        variants += [word[:-1], word[1:]]
    return any(re.search(rf"\b{re.escape(variant)}\b", clue) for variant in variants)


def _named_choices(guess: str, choices: list[str]) -> set[str]:
    """Returns the choices that the guess names, in lower case."""
    longest_first = sorted(choices, key=len, reverse=True)
    any_choice = "|".join(re.escape(choice.casefold()) for choice in longest_first)
    # A choice or its plural, with no Latin letter beside it. `\b` would miss a word in a script that has no spaces.
    return set(re.findall(rf"(?<![a-z])({any_choice})(?:e?s)?(?![a-z])", guess.casefold()))


KIND = Taboo
