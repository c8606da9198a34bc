"""Each reply is scored by the judge, alone."""

import math

from asyncrl.envs.judges.judge import Judge
from asyncrl.types import Row

SECONDS = math.inf  # the judge has its own limits, and its slowness is not the answer's fault


async def grade(completion: str, problem: Row, judge: Judge) -> float:
    return await judge.score(completion, problem)


KIND = grade
