"""Grading maths answers."""

import pytest

from asyncrl.envs.graders.maths import gold_answer, is_correct

# Replies, by the gold answer that they are graded against.
RIGHT = {
    "18": [
        "18",
        "18.",
        "18.00",
        "3 + 15 = 18.",
        r"\boxed{18}",
        r"$\boxed{\$18}$",
        r"\boxed{x = 18}",
        r"\boxed 18",
        r"\boxed{18 \text{ dollars}}",
        r"\boxed{\textbf{18}}",
        r"\boxed{18^\circ}",
        r"\boxed{\frac{36}{2}}",
        r"\boxed{\sqrt{324}}",
        r"\boxed{9 \times 2 = 18}",
        r"\boxed{18} after 3 tries",
        r"\boxed{18} or \boxed{18.0}",
        r"\boxed{17}. Wait, that is wrong: \boxed{18}",
        r"Put it in \boxed{}: \boxed{18}",
        "<answer>18</answer>",
        "9 * 2 = 18\n#### 18",
        "The final answer is 9 eggs * 2 = 18\n#### 18",
        "#### Step 1\nShe has 9.\nSo 18.",
        "The answer is 18 out of 20",
        "The answer is: $18.",
        "**Answer:** 18",
        "**Final Answer**\n\n18 eggs in 2 days",
        "The answer is 18 (9 x 2 = 18).",
        "The answer is 18, since 20 - 2 is that.",
        "the answer is eighteen",
        "She makes **$18** in 3 weeks.",
        "**Step 2:** She makes 18 dollars.",
        "She has 9.\nSo 18 dollars.\nI hope it helps!",
        "She earns $18 in 5 days.",
        "It is 18 because 20 is too many",
        "18 hours, or 1080 minutes.\n#### 18",
        "It is 18kg",
        "The answer is 18 hours or 1080 minutes.",
        "Total: 9 + 9 = 18 eggs for 2 people.",
        "- First 9\n- Then 18",
    ],
    "1,234.5": [
        "It costs $1,234.50",
        "1234.5",
        r"\boxed{1{,}234.5}",
        "€1\u202f234.5",
        r"\boxed{\frac{2469}{2}}",
        "1234 1/2",
    ],
    "-7": ["-7", "It is \N{MINUS SIGN}7.", "-$7", r"\boxed{-\frac{14}{2}}", "3 - 10 = -7", r"\boxed{- 7}"],
    ".5": ["0.5", "1/2", r"\boxed{\frac12}", r"\boxed{\dfrac{1}{2}}", "50%", "The answer is .5", "1/2 or 0.5", "5e-1"],
    "18.0": [
        "Answer: 9 eggs × $2 = $18",
        "The answer is not 26; it is 18.",
        "To find the answer: first 9.\nThen 9*2 = 18.",
        "**3.** She makes $18.",
        '{"steps": "16-7=9", "answer": "18", "confidence": 0.95}',
        "| 9 | $2 | **$18** |",
        "She makes $18 a day by selling 9 eggs.",
        "With **9** eggs left, she makes $18.",
        "It is 18.\n\nConfidence: 95%",
        "9 × $2 = $18 per day (or $126 per week).",
        "The area is 18 cm².",
        "The answer is 20. Wait, no, it's 18.",
    ],
    "70000": ["The answer is $70k", "The answer is 70 000"],
    "1/2": ["The answer is ½", "The answer is one half"],
    r"\text{4:30 p.m.}": [r"\boxed{4:30 PM}", "The answer is 4:30."],
    r"3\pi": [r"\boxed{3\pi \text{ cm}^2}"],
    "25": ["25%", r"\boxed{25\%}"],
    "1500000": ["1.5 million", r"\boxed{1.5 \times 10^{6}}", r"\boxed{1,\!500,\!000}"],
    r"2\sqrt{2}": [r"\boxed{\sqrt8}", r"The answer is $\sqrt{8}$.", r"\sqrt{8}", "The answer is 2√2", "2*sqrt(2)"],
    "x^2+2x+1": [r"\boxed{(x+1)^2}"],
    r"\left( 3, \frac{\pi}{2} \right)": [r"\boxed{(3, \pi/2)}"],
    "1,-2": [r"\boxed{-2, 1}", r"\boxed{1} and \boxed{-2}"],
    r"\text{(C)}": [r"\boxed{C}", "The answer is (C)."],
    r"\text{east}": [r"\boxed{East}", "The answer is east."],
    "52_8": [r"\boxed{52_{8}}"],
}
WRONG = {
    "18": [
        "",
        "118",
        "180",
        "-18",
        "1.8",
        ".18",
        "18.5",
        "18/5",
        "1/0",
        "9" * 5000,
        "18 apples, then 8",
        r"\boxed{18",
        "17 or 18",
        "18 or 17",
        "16, 17, 18",
        "16 17 18",
        "16\n17\n18",
        "- 17\n- 18",
        "17-18",
        "between 17 and 18",
        "17 apples or 18 apples",
        "The answer is 18 or 19",
        "The answer is 18, 19, 20",
        "The answer is 18. Or maybe 20.",
        "The answer is 17. The answer is 18.",
        "#### 17\n#### 18",
        "#### 18 or 19",
        "**17** or **18**",
        "$17 or $18",
        r"\boxed{17} or \boxed{18}",
        r"\boxed{17} \boxed{18}",
        r"\boxed{1}\boxed{8}",
        r"\boxed{17, 18}",
        r"\boxed{18} or 19",
        r"\boxed{18 \text{ or } 19}",
        r"\boxed{18} no, \boxed{17}",
        r"\boxed{18}. The answer is 17.",
        r"18, so \boxed{17}",
        r"\boxed{18x}",
        r"\boxed{18\pi}",
        r"\boxed{18^2}",
        r"The answer is 18\sqrt{2}",
        "x^18",
        "The answer is 18 + 2",
        r"\boxed{13 + 5}",
        r"\boxed{17.9999999}",
        r"\boxed{x=17 \text{ or } x=18}",
        r"\boxed{\pm 18}",
    ],
    "18.0": [
        "The answer is not 18.",
        "It's not 18.",
        "The answer is more than 18",
        "The answer is negative 18",
        "The answer is 18. Wait, no, it's 20.",
        r"\boxed{18 \text{ (or 17, 19)}}",
        "18 thousand",
        "18k",
        "18²",
        "18½",
        r"\boxed{18 \text{ million}}",
        "18 and a half",
        "18 dollars and 50 cents",
        r"\boxed{18t}",
    ],
    "3:45 PM": [r"\boxed{1:15 PM}", r"\boxed{3:45 AM}"],
    "2m": [r"\boxed{2}"],
    "1/3": ["0.33", r"\boxed{0.333333}"],
    ".5": ["5", r"\boxed{5}"],
    "10000000000000001": ["10000000000000000", r"\boxed{10^{16}}"],
    r"\sqrt2": [r"\boxed{1.414214}", r"\boxed{2}", r"The answer is $\sqrt3$ or $\sqrt2$."],
    "(1,2)": [r"\boxed{(2,1)}"],
    "1,-2": [r"\boxed{1}", r"\boxed{1, -2, 3}"],
    r"\text{east}": [r"\boxed{seat}", "The answer is east or west."],
    "52_8": [r"\boxed{52_9}"],
}


@pytest.mark.parametrize("gold", RIGHT)
def test_final_answer_is_found_however_it_is_written(gold):
    rejected = [reply for reply in RIGHT[gold] if not is_correct(reply, gold, "How much, at $2, in 5 days?")]
    assert rejected == []


@pytest.mark.parametrize("gold", WRONG)
def test_wrong_hedged_or_unworked_answer_gets_nothing(gold):
    accepted = [reply for reply in WRONG[gold] if is_correct(reply, gold, "What is 13 + 5?")]
    assert accepted == []


def test_gold_is_taken_from_a_worked_solution():
    assert gold_answer("2+3=5\n#### 5") == "5"
    assert gold_answer(r"so \boxed{a_{1}}.") == "a_{1}"
    assert gold_answer(" 7 ") == "7"


def test_answer_may_be_counted_in_the_scale_that_the_question_speaks_of():
    assert is_correct("1.5 million", "1.5", "In millions?")
    assert not is_correct("1.5 million", "1.5", "How many?")
