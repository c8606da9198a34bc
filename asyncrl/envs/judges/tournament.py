"""A group's replies, matched against one another."""

from collections.abc import Awaitable, Sequence
from statistics import fmean
from typing import TypeVar

from asyncrl.envs.judges.judge import Judge, Match, by_scores, together
from asyncrl.envs.others.host import NoAnswer
from asyncrl.errors import UserError
from asyncrl.types import Metrics, Row

T = TypeVar("T")


def pairings(size: int, matches: int | None) -> list[tuple[int, int]]:
    """Each meets `matches` others, or all: its nearest neighbours in a ring, and for an odd number the one opposite."""
    matches = size - 1 if matches is None else min(matches, size - 1)
    if matches % 2 and size % 2:
        raise UserError(f"{size} replies cannot each play {matches} matches. Make matches or group_size even.")
    distances = [*range(1, matches // 2 + 1), *[size // 2] * (matches % 2)]
    return sorted({(min(a, b), max(a, b)) for a in range(size) for b in ((a + d) % size for d in distances)})


async def tournament(
    judge: Judge, replies: Sequence[str], problem: Row, pairs: Sequence[tuple[int, int]]
) -> list[tuple[float, Metrics]]:
    """Each reply's mean preference over its matches. One in which the judge failed, in either order, is void."""
    scores: dict[str, float] = {}
    met = sorted({(min(texts), max(texts)) for a, b in pairs if len(texts := {replies[a], replies[b]}) == 2})
    if judge.sees_pairs:
        outcomes = await together(_unless_failed(judge._match(a, b, problem)) for a, b in met)
    else:  # a reply that cannot be scored would have no match left
        distinct = list(dict.fromkeys(replies))
        scores = dict(zip(distinct, await together(judge.score(each, problem) for each in distinct), strict=True))
        outcomes = [by_scores(scores[a], scores[b]) for a, b in met]
    results, standings = dict(zip(met, outcomes, strict=True)), []
    for place, reply in enumerate(replies):
        rivals = [replies[b if a == place else a] for a, b in pairs if place in (a, b)]
        reward, metrics = _standing(reply, rivals, results)
        standings.append((reward, {"score": scores[reply]} if scores else metrics))
    return standings


def _standing(
    reply: str, rivals: Sequence[str], results: dict[tuple[str, str], Match | NoAnswer]
) -> tuple[float, Metrics]:
    """Equal replies tie without the judge, so they say nothing of it."""
    asked = [(reply < rival, results[min(reply, rival), max(reply, rival)]) for rival in rivals if rival != reply]
    played = [(is_a, match) for is_a, match in asked if isinstance(match, Match)]
    if asked and not played:
        raise NoAnswer(f"the judge failed in every match of one reply. {asked[-1][1]}")
    shares = [match.preference if is_a else 1 - match.preference for is_a, match in played]
    reward = fmean(shares + [0.5] * (len(rivals) - len(asked)))
    if not asked:
        return reward, {}
    metrics = {name: fmean(match.metrics[name] for _, match in played) for name in Match().metrics}
    return reward, metrics | {"judge_failed": 1 - len(played) / len(asked)}


async def _unless_failed(call: Awaitable[T]) -> T | NoAnswer:
    try:
        return await call
    except NoAnswer as error:
        return error
