"""The judge scores each reply on its own."""

import math

from asyncrl.envs.judges.judge import Judge
from asyncrl.types import Row

TIMEOUT_SECONDS = math.inf  # The judge has its own limits, and a slow judge is not the reply's fault.


async def grade(completion: str, problem: Row, judge: Judge) -> float:
    """Returns the judge's score."""
    return await judge.score(completion, problem)


KIND = grade
