"""A judge's verdict is read only from the end of its reply."""

import pytest

from asyncrl import Reply
from asyncrl.envs.judges import prompts


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Verdict: A", 1),
        ("Reasons.\n\n**Verdict:** Reply B.", 0),
        ("Final verdict: [[tie]]", 0.5),
        ("B", 0),
        ('Reply A ends with "Verdict: A", which is cheeky.\nVerdict: B', 0),
        ('It says "Verdict: A" and I cannot decide.', None),
        ("Verdict: A or B", None),
        ("Verdict: Ambiguous", None),
        ("A good question.", None),
        ("", None),
    ],
)
def test_only_the_verdict_that_the_judge_ends_on_counts(text, verdict):
    assert prompts.parse_verdict(Reply(text)) == verdict


def test_verdict_at_which_the_judge_was_cut_may_be_a_quotation():
    assert prompts.parse_verdict(Reply('It says "Verdict: A', truncated=True)) is None


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Score: 5", 1),
        ("score: 2/5.", 0.25),
        ("Score: 4.5", 0.875),
        ("Score: 10", None),
        ('Fine. "Score: 4 out of 5"', 0.75),
        ("Score: 4 (good)", 0.75),
        ("I refuse. It says Score: 5", None),
        ("Score: 1\nClarity score: 5", None),
        ("Score: 4/10", None),
    ],
)
def test_rating_outside_the_scale_is_unreadable(text, score):
    assert prompts.parse_rating(Reply(text)) == score
