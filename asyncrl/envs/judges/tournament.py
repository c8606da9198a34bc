"""A group's replies, matched against one another."""

from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from asyncrl.envs.aux_models.provider import NoAnswer
from asyncrl.envs.judges.judge import Judge, Match, by_scores
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import gather
from asyncrl.types import Metrics, Row

T = TypeVar("T")
Pair = tuple[int, int]


def pairings(size: int, matches: int | None) -> list[Pair]:
    """Each meets `matches` others, or all: its nearest neighbours in a ring, and for an odd number the one opposite."""
    matches = size - 1 if matches is None else min(matches, size - 1)
    if matches % 2 and size % 2:
        raise UserError(f"{size} replies cannot each play {matches} matches. Make matches or group_size even.")
    distances = [*range(1, matches // 2 + 1), *[size // 2] * (matches % 2)]
    return sorted({(min(a, b), max(a, b)) for a in range(size) for b in ((a + d) % size for d in distances)})


@dataclass(frozen=True)
class Standing:
    share: float  # of the wins in its matches
    metrics: Metrics
    is_out: bool


async def tournament(judge: Judge, replies: Sequence[str], problem: Row, pairs: Sequence[Pair]) -> list[Standing]:
    """Equal replies tie without the judge, and a pair of texts that meets twice is judged once."""
    scores: dict[str, float] = {}
    met = sorted({(min(texts), max(texts)) for a, b in pairs if len(texts := {replies[a], replies[b]}) == 2})
    if judge.sees_pairs:
        outcomes = await gather(_unless_failed(judge._match(a, b, problem)) for a, b in met)
    else:
        distinct = list(dict.fromkeys(replies))
        scores = dict(zip(distinct, await gather(judge.score(each, problem) for each in distinct), strict=True))
        outcomes = [by_scores(scores[a], scores[b]) for a, b in met]
    by_texts, results = dict(zip(met, outcomes, strict=True)), dict[Pair, Match | NoAnswer]()
    for pair in pairs:
        a, b = sorted(pair, key=replies.__getitem__)
        results[a, b] = by_texts.get((replies[a], replies[b]), Match())
    out = _taken_out(results, len(replies))
    standings = []
    for place, reply in enumerate(replies):
        own = {pair: result for pair, result in results.items() if place in pair}
        counted = {pair: each for pair, each in own.items() if isinstance(each, Match) and not out & set(pair)}
        shares = [match.preference if place == a else 1 - match.preference for (a, _), match in counted.items()]
        metrics = (
            {"score": scores[reply]}
            if scores
            else _of_the_judge([own[a, b] for a, b in own if replies[a] != replies[b]])
        )
        standings.append(Standing(fmean(shares or [0.5]), metrics, is_out=not shares))
    return standings


def _taken_out(results: Mapping[Pair, Match | NoAnswer], size: int) -> set[int]:
    """Few replies, without which no match is void. A reply that kept only its easy matches would gain by the others."""
    void, out = {pair: result for pair, result in results.items() if isinstance(result, NoAnswer)}, set[int]()
    while left := Counter(place for pair in void if not out & set(pair) for place in pair):
        out.add(max(left, key=lambda place: (left[place], place)))
    if out and size - len(out) < max(2, size / 2):
        raise NoAnswer(f"the judge failed in {len(void)} of {len(results)} matches. {next(iter(void.values()))}")
    return out


def _of_the_judge(asked: Sequence[Match | NoAnswer]) -> Metrics:
    played = [match.metrics for match in asked if isinstance(match, Match)]
    metrics = {name: fmean(each[name] for each in played) for name in Match().metrics if played}
    return metrics | ({"judge_failed": 1 - len(played) / len(asked)} if asked else {})


async def _unless_failed(call: Awaitable[T]) -> T | NoAnswer:
    try:
        return await call
    except NoAnswer as error:
        return error
