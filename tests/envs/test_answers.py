import pytest

from asyncrl.envs.answers import gold_answer, is_correct


@pytest.mark.parametrize(
    ("reply", "gold", "correct"),
    [
        ("3 + 4 = 7.", "7", True),
        ("7 apples, or 8", "7", False),
        ("It costs $1,234.50", "1234.5", True),
        ("17", "7", False),
        ("-7", "7", False),
        ("10-7", "7", True),
        ("0.33", "1/3", False),
        (r"\boxed{\frac{1}{2}} after 3 tries", "0.5", True),
        (r"\boxed{1} no, \boxed{2}", "12", False),
        (r"\boxed{1} no, \boxed{2}", "2", True),
        ("The answer is 5 out of 9", "5", True),
        (r"\boxed{x^{2} + 1}", "x^{2}+1", True),
        ("", "0", False),
        ("1/0", "1", False),
        ("9" * 5000, "9", False),
    ],
)
def test_final_answer_is_compared_exactly(reply, gold, correct):
    assert is_correct(reply, gold) is correct


def test_gold_is_taken_from_a_worked_solution():
    assert [gold_answer(text) for text in ("2+3=5\n#### 5", r"so \boxed{a_{1}}.", " 7 ")] == ["5", "a_{1}", "7"]
