"""Ranks a group's completions by having a judge compare them in pairs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from asyncrl.envs.aux_models.provider import NoAnswer
from asyncrl.envs.judges.judge import Judge, Match
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import gather
from asyncrl.types import Metrics, Row

Pair = tuple[int, int]
"""The indices of two completions."""
_Results = Mapping[Pair, Match | NoAnswer]


@dataclass(frozen=True)
class Standing:
    """How one completion did in a tournament."""

    win_rate: float  # It is 0.5 if none of its matches counts.
    metrics: Metrics
    excluded: bool  # None of its matches counts.


def pairings(size: int, matches: int | None) -> list[Pair]:
    """Returns pairs in which each of `size` completions meets `matches` others, or all others for None.

    The completions stand in a ring. Each meets its nearest neighbours and, if `matches` is odd, the one opposite.
    """
    if matches is None or matches > size - 1:
        matches = size - 1
    distances = list(range(1, matches // 2 + 1))
    if matches % 2 == 1:
        if size % 2 == 1:
            raise UserError(f"{size} replies cannot each play {matches} matches. Make matches or group_size even.")
        distances.append(size // 2)
    pairs = set()
    for a in range(size):
        for distance in distances:
            b = (a + distance) % size
            pairs.add((min(a, b), max(a, b)))
    return sorted(pairs)


async def tournament(judge: Judge, completions: Sequence[str], problem: Row, pairs: Sequence[Pair]) -> list[Standing]:
    """Returns each completion's standing. Equal texts tie without the judge, and no two texts are compared twice."""
    # Each pair is put in the order of its texts, so that pairs with the same two texts can share one match.
    ordered_pairs = [(a, b) if completions[a] <= completions[b] else (b, a) for a, b in pairs]
    texts_by_pair = {(a, b): (completions[a], completions[b]) for a, b in ordered_pairs}
    text_pairs = sorted({(first, second) for first, second in texts_by_pair.values() if first != second})

    score_by_text: dict[str, float] = {}
    outcomes: Sequence[Match | NoAnswer]
    if judge.sees_pairs:
        outcomes = await gather(_try_match(judge, first, second, problem) for first, second in text_pairs)
    else:
        score_by_text = await _score_distinct(judge, completions, problem)
        outcomes = [Match.from_scores(score_by_text[first], score_by_text[second]) for first, second in text_pairs]
    outcome_by_texts = dict(zip(text_pairs, outcomes, strict=True))
    results = {pair: outcome_by_texts.get(texts, Match()) for pair, texts in texts_by_pair.items()}

    excluded = _choose_excluded(results, len(completions))
    standings = []
    for index, completion in enumerate(completions):
        if judge.sees_pairs:
            judged = [results[a, b] for a, b in results if index in (a, b) and completions[a] != completions[b]]
            metrics = _judge_metrics(judged)
        else:
            metrics = {"score": score_by_text[completion]}
        wins = _wins(index, results, excluded)
        win_rate = fmean(wins) if wins else 0.5
        standings.append(Standing(win_rate, metrics, excluded=not wins))
    return standings


async def _try_match(judge: Judge, a: str, b: str, problem: Row) -> Match | NoAnswer:
    try:
        return await judge._match(a, b, problem)
    except NoAnswer as error:
        return error


async def _score_distinct(judge: Judge, completions: Sequence[str], problem: Row) -> dict[str, float]:
    texts = list(dict.fromkeys(completions))
    scores = await gather(judge.score(text, problem) for text in texts)
    return dict(zip(texts, scores, strict=True))


def _choose_excluded(results: _Results, size: int) -> set[int]:
    """Returns a few completions without which no match has failed. Raises `NoAnswer` if too few would be left.

    Dropping only the failed matches would be unfair: a completion that kept just its easy matches would gain by it.
    """
    failures = {pair: result for pair, result in results.items() if isinstance(result, NoAnswer)}
    excluded = set[int]()
    remaining = list(failures)
    while remaining:
        failure_counts = Counter(index for pair in remaining for index in pair)
        _, worst = max((count, index) for index, count in failure_counts.items())
        excluded.add(worst)
        remaining = [pair for pair in remaining if worst not in pair]
    if excluded and size - len(excluded) < max(2, size / 2):
        first_failure = next(iter(failures.values()))
        raise NoAnswer(f"the judge failed in {len(failures)} of {len(results)} matches. {first_failure}")
    return excluded


def _wins(index: int, results: _Results, excluded: set[int]) -> list[float]:
    """Returns how far a completion won each of its matches that count, from 0 to 1."""
    wins = []
    for (a, b), result in results.items():
        if isinstance(result, NoAnswer) or a in excluded or b in excluded:
            continue
        if index == a:
            wins.append(result.preference)
        elif index == b:
            wins.append(1 - result.preference)
    return wins


def _judge_metrics(results: Sequence[Match | NoAnswer]) -> Metrics:
    """Returns how the judge behaved in these matches: its mean position bias, flips and failures."""
    metrics: Metrics = {}
    match_metrics = [result.metrics for result in results if isinstance(result, Match)]
    if match_metrics:
        for name in match_metrics[0]:
            metrics[name] = fmean(each[name] for each in match_metrics)
    if results:
        metrics["judge_failed"] = 1 - len(match_metrics) / len(results)
    return metrics
