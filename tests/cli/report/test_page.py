"""Checks the data that `asyncrl report` puts in its page."""

import json
import re

import pytest

from asyncrl.cli.report.page import write_report
from asyncrl.runtime.errors import UserError
from benchmarks.long_report import lengthen


def data_in(page):
    match = re.search(r'type="application/json">(.*?)</script>', page.read_text(), re.S)
    return json.loads(match[1])


@pytest.fixture
def data(trained, tmp_path):
    write_report(trained.run, tmp_path / "report.html")
    return data_in(tmp_path / "report.html")


@pytest.fixture
def sampled_groups(data):
    groups = [group for group in data["groups"] if group["env"] == "letters"]
    assert len(groups) == 6
    return groups


def first_curve(data, title):
    (chart,) = [chart for chart in data["charts"] if chart["title"] == title]
    return chart["series"][0]["points"]


def test_reward_chart_has_each_steps_reward(trained, data):
    means = [mean for _, mean, _, _ in first_curve(data, "Reward")]
    rewards = [line["reward"] for line in trained.metrics()[1:]]
    assert means == pytest.approx(rewards, 1e-3)


def test_held_out_chart_has_a_point_for_each_evaluation(data):
    assert [step for step, *_ in first_curve(data, "Held-out reward")] == [0, 3]


def test_advantages_are_those_that_were_trained_on(sampled_groups):
    for group in sampled_groups:
        rewards = [episode["reward"] for episode in group["episodes"]]
        leave_one_out = [reward - (sum(rewards) - reward) / 3 for reward in rewards]
        assert [episode["advantage"] for episode in group["episodes"]] == pytest.approx(leave_one_out)


def test_prompt_is_shown_as_the_model_saw_it(sampled_groups):
    for group in sampled_groups:
        question = json.loads(group["row"])["prompt"]
        assert group["prompt"] == f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def test_markup_in_a_run_does_not_end_the_pages_data(data, markup):
    assert [group["reason"] for group in data["groups"] if group["env"] == "broken"] == [markup]


def test_steps_and_env_choose_the_transcripts(trained, tmp_path):
    write_report(trained.run, tmp_path / "report.html", steps="2", env="letters")
    groups = data_in(tmp_path / "report.html")["groups"]
    assert [group["step"] for group in groups] == [2, 2]


def test_output_that_is_no_html_file_is_refused(trained):
    with pytest.raises(UserError, match=r"ledger\.sqlite.*\.html"):
        write_report(trained.run, trained.run / "ledger.sqlite")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"steps": "3-1"}, "--steps"),
        ({"steps": "last"}, "--steps"),
        ({"steps": "50-60"}, "1 to 3"),
        ({"env": "leters"}, '"letters"'),
    ],
)
def test_filter_that_matches_nothing_is_refused(trained, option, named):
    with pytest.raises(UserError, match=named):
        write_report(trained.run, **option)


@pytest.mark.system
async def test_page_of_ten_thousand_steps_is_small_and_covers_the_whole_run(project):
    await lengthen(project, 10_000, groups_a_step=1)

    write_report(project.run)

    page = project.run / "report.html"
    steps = [group["step"] for group in data_in(page)["groups"]]
    assert page.stat().st_size < 10**7
    assert {step // 1000 for step in steps} == set(range(11))
    assert steps[0] == 1
