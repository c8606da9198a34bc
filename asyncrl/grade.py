"""`asyncrl grade`: score the completions in a file, with no model."""

import asyncio
import json
import os
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from asyncrl.config.loading import env_settings
from asyncrl.engines.hosting import Hosting
from asyncrl.envs.binding import Binding
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.data.datafile import DataFile
from asyncrl.envs.function import RewardFunction
from asyncrl.envs.others.cast import Cast
from asyncrl.envs.others.host import NeedsWeights
from asyncrl.envs.renderer import Reply, split_reasoning
from asyncrl.envs.rows import find_field
from asyncrl.envs.scores import as_metrics, as_reward
from asyncrl.errors import ProblemError, UserError
from asyncrl.types import Row

_AHEAD = 256  # rows that are under way


async def grade(kind: str, file: Path, overrides: Sequence[str]) -> int:
    """Gives 1 if any row could not be graded."""
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what a reward prints is no part of the result
        try:
            return await _grade(kind, DataFile(file), overrides, lambda line: print(line, file=output, flush=True))
        except BrokenPipeError:
            os.dup2(2, output.fileno())
            return 0
        except UserError as error:
            raise UserError(_as_typed(str(error))) from None


async def _grade(kind: str, data: DataFile, overrides: Sequence[str], write: Callable[[str], None]) -> int:
    binding = Binding("graded", env_settings(kind, overrides), Path.cwd())
    if "length" in binding.settings.rewards or binding.settings.truncation == "penalty":
        raise UserError("A length is counted in a model's tokens. Remove rewards.length, and the penalty.")
    function = RewardFunction(binding) if binding.is_function else None
    respond, waiting = function or _chat(binding), deque[asyncio.Task[Row]]()
    total, failed = 0.0, 0
    cast = Cast(binding, binding.settings.sampling, None).running(Hosting(_no_base))
    async with cast, function.running() if function else binding.set_up(), asyncio.TaskGroup() as tasks:
        began = time.monotonic()
        for index in data.indices:
            waiting.append(tasks.create_task(_graded(binding, respond, data, index)))
            while waiting and (len(waiting) >= _AHEAD or index == data.indices[-1]):
                write(json.dumps(line := await waiting.popleft()))
                total, failed = total + (line["reward"] or 0), failed + (line["reward"] is None)
        seconds, scored = time.monotonic() - began, len(data.indices) - failed
    mean = f", with a mean reward of {total / scored:.4g}" if scored else ""
    print(
        f"Graded {scored} in {seconds:.1f} s{mean}." + f' {failed} failed: see "error".' * bool(failed), file=sys.stderr
    )
    return int(failed > 0)


async def _graded(
    binding: Binding, respond: Callable[[Reply, Row], Awaitable[ChatStep]], data: DataFile, index: int
) -> Row:
    row: Row = {}
    try:
        row = data.row(index)
        if "completion" not in map(str.lower, row):
            raise ProblemError(f'no "completion" field (found: {", ".join(row)}).')
        completion = next(value for name, value in row.items() if name.lower() == "completion")
        if isinstance(completion, list | dict):
            raise ProblemError('"completion" is not text.')
        answer, reasoning = split_reasoning("" if completion is None else str(completion))
        problem = data.row(index)
        if field := binding.settings.prompt_field:
            problem["prompt"] = find_field(row, [field], "prompt_field")
        step = await respond(Reply(answer, reasoning or "", row.get("truncated") is True), problem)
        return row | {"reward": as_reward(step.reward), "metrics": as_metrics(step.metrics)}
    except Exception as error:
        return row | {"reward": None, "error": _as_typed(f"{data.where(index)}: {binding.explain(error)}")}


def _chat(binding: Binding) -> Callable[[Reply, Row], Awaitable[ChatStep]]:
    if not binding.is_a(ChatEnv) or binding.wants("renderer"):
        raise UserError(
            f'"{binding.settings.kind}" needs a model. Name math, match, code, judged, a function or a ChatEnv.'
        )

    async def respond(reply: Reply, problem: Row) -> ChatStep:
        chat: Any = binding.call(binding.target, problem=problem, group_size=1, seed=0)
        chat.problem = getattr(chat, "problem", problem)
        step: ChatStep = await chat.respond(reply)
        return step

    return respond


async def _no_base(*_: object) -> NoReturn:
    raise NeedsWeights


def _as_typed(message: str) -> str:
    """This command's settings have no table's name before them."""
    return message.replace("env.graded.", "").replace("env.graded: ", "").replace("env.graded ", "The kind ")
