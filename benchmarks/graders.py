"""Grade a data set's own solutions, and wrong answers made from them.

    python -m benchmarks.graders FILE...

Each file is GSM8K, MATH, HumanEval or MBPP as published.
"""

import asyncio
import re
import sys
import time
from pathlib import Path

from asyncrl.config.loading import env_settings
from asyncrl.data.datafile import DataFile
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.function import RewardFunction
from asyncrl.envs.graders.code.tasks import task_of
from asyncrl.rendering.renderer import Reply
from asyncrl.types import Row

OFF_BY_ONE = """
def _spoilt(function, depth=[0]):
    def call(*arguments):
        depth[0] += 1
        value = function(*arguments)
        depth[0] -= 1
        if depth[0] or isinstance(function, type):
            return value
        if isinstance(value, (str, list, tuple)) and value:
            return value[1:]
        return (not value) if isinstance(value, bool) else value + 1 if isinstance(value, (int, float)) else [value]
    return call
"""


def answers(row: Row) -> tuple[str, str, str]:
    """The kind, the published solution, and the same with a digit changed or a result that is off by one."""
    if "canonical_solution" in row or "code" in row:
        right = row.get("code") or row["prompt"] + row["canonical_solution"]
        spoiling = "".join(f"{name} = _spoilt({name})\n" for name in task_of(row, None).wanted)
        return "code", right, f"{right}\n{OFF_BY_ONE}{spoiling}"
    if "solution" not in row:
        return "math", row["answer"], changed(row["answer"])
    return "math", row["solution"], row["solution"].rpartition("\\boxed")[0] + f"\\boxed{{{changed(row['answer'])}}}$."


def changed(text: str) -> str:
    text, count = re.subn(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), text)
    return text if count else f"2{text}"


async def measure(path: Path) -> None:
    data = DataFile(path)
    rows = [data.row(index) for index in data.indices]
    (kind, *_), *both = zip(*map(answers, rows), strict=True)
    function = RewardFunction(EnvCode("measured", env_settings(kind, []), Path.cwd()))
    async with function.running():
        for name, expected, texts in zip(("right", "wrong"), (1, 0), both, strict=True):
            began = time.monotonic()
            steps = await asyncio.gather(*map(function, map(Reply, texts), rows))
            rate = len(rows) / (time.monotonic() - began)
            missed = [data.where(index) for index, step in enumerate(steps) if step.reward != expected]
            print(
                f"{path}: {len(rows) - len(missed)} of {len(rows)} {name} ones score {expected}, {rate:.0f} a second.",
                *missed,
            )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        asyncio.run(measure(Path(argument)))
