"""Means with intervals, pass@k and paired differences.

The problem is the unit. Samples of one problem are not independent, so they are averaged first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """With a 95% interval, which one value alone does not give."""

    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Comparison:
    difference: Estimate
    p_value: float | None
    better: int
    worse: int
    equal: int


def estimate(values: Sequence[float]) -> Estimate:
    """Wilson's interval for zeros and ones, which holds also when all are alike. Student's for anything else."""
    if set(values) <= {0, 1}:
        low, high = stats.binomtest(int(sum(values)), len(values)).proportion_ci(method="wilson")
        return Estimate(fmean(values), float(low), float(high))
    return _student(values)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def compare(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Comparison | None:
    """On the problems that both have. McNemar's exact test for zeros and ones, and else the paired t-test."""
    if not (differences := [ours[index] - theirs[index] for index in sorted(ours.keys() & theirs.keys())]):
        return None
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    if {*ours.values(), *theirs.values()} <= {0, 1} or len(set(differences)) == 1:
        p_value = float(stats.binomtest(better, better + worse).pvalue) if better + worse else 1.0
    else:
        p_value = float(stats.ttest_1samp(differences, 0).pvalue)
    return Comparison(_student(differences), p_value, better, worse, len(differences) - better - worse)


def _student(values: Sequence[float]) -> Estimate:
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    half = float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - half, mean + half)
