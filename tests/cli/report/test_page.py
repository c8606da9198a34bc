import json
import re
import shutil

import pytest
from playwright.async_api import async_playwright

from asyncrl.cli.report import curves
from asyncrl.cli.report.page import write_report
from asyncrl.runtime.errors import UserError
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.long_report import lengthen
from tests.envs.scripted import by_episode, env_keys, play

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- {{data}} \u2028"
CALL = '<think>Add.</think><tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>'


def data_of(run):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', (run / "report.html").read_text(), re.S)[1])


@pytest.fixture
async def run(long_context_project):
    """Three real steps, then a group with tools, a game and a failure."""
    long_context_project.write_code("def reward(completion): return len(completion) % 5 + 10 * (completion == '42')")
    await long_context_project.train(long_context_project.with_eval, "advantage.leave_one_out=true")
    tools = await play(
        long_context_project, by_episode([CALL, "42"], [HOSTILE]), "group_size=2", *env_keys('tools=["calculator"]')
    )
    game = await play(
        long_context_project, by_episode("123", "45", "1", "1"), "group_size=2", *env_keys("kind=tictactoe", "data=")
    )
    with Ledger.open(long_context_project.run / "ledger.sqlite") as ledger:
        problems = [Problem(env, 9, 0, json.dumps({"prompt": HOSTILE})) for env in ("tools", "game", "broken")]
        ledger.add_problems(problems)
        ledger.add_group(problems[0].id, "worker", tools, "trained")
        ledger.add_group(problems[1].id, "worker", game, "trained")
        ledger.set_back(problems[2].id, {}, HOSTILE)
    write_report(long_context_project.run, None, None, None)
    return long_context_project.run


async def test_page_has_the_runs_numbers_and_the_advantages_that_were_trained_on(run, long_context_project):
    data = data_of(run)
    charts = {chart["title"]: chart["series"][0]["points"] for chart in data["charts"]}
    assert [point[1] for point in charts["Reward"]] == pytest.approx(
        [line["reward"] for line in long_context_project.metrics()[1:]], 1e-3
    )
    assert [point[0] for point in charts["Held-out reward"]] == [0, 3]
    for group in (group for group in data["groups"] if group["env"] == "letters"):
        rewards = [episode["reward"] for episode in group["episodes"]]
        expected = [reward - (sum(rewards) - reward) / 3 for reward in rewards]
        assert [episode["advantage"] for episode in group["episodes"]] == pytest.approx(expected)
        assert (
            group["prompt"]
            == f"<|im_start|>user\n{json.loads(group['row'])['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        )
    write_report(run, None, "2", "letters")
    assert [group["step"] for group in data_of(run)["groups"]] == [2, 2]
    for arguments in ((run / "ledger.sqlite", None, None), (None, "3-1", None), (None, None, "leters")):
        with pytest.raises(UserError):
            write_report(run, *arguments)


@pytest.mark.system
async def test_page_works_in_a_browser_and_text_stays_text(run):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, requests = await browser.new_page(offline=True), [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        await page.goto((run / "report.html").as_uri())

        titles = " ".join(await page.locator("figcaption").all_inner_texts())
        assert all(word in titles for word in ("Reward", "Held-out", "KL", "Entropy", "length", "Lag"))
        widths = await page.locator("polyline").evaluate_all("lines => lines.map((each) => each.getBBox().width)")
        assert max(widths) > 200
        assert await page.locator("#timeline rect").count() == 6

        async def shown():
            return await page.locator(".group summary b").all_inner_texts()

        assert len(await shown()) == 9
        await page.fill("[name=first]", "2")
        await page.fill("[name=last]", "2")
        assert await shown() == ["Step 2 · letters"] * 2
        await page.fill("[name=last]", "")
        await page.fill("[name=least]", "5")
        assert await shown() == ["Step 3 · tools"]
        assert await page.locator(".said").last.text_content() == HOSTILE
        assert await page.locator(".call").inner_text() == 'calculator({"expression": "6*7"})'
        assert "<tool_response>42" in await page.locator(".result").inner_text()
        assert await page.locator(".reasoning").inner_text() == "Add."
        left, right = [await each.bounding_box() for each in await page.locator(".episode").all()]
        assert (left["y"], left["x"] < right["x"]) == (right["y"], True)
        await page.fill("[name=least]", "")
        await page.select_option("[name=env]", "game")
        assert await page.locator(".role").all_inner_texts() == ["X", "O", "X", "O"]
        assert (await page.locator(".advantage").all_inner_texts())[:2] == ["advantage +0.5", "advantage +0.5"]
        await page.select_option("[name=env]", "")
        await page.fill("[name=text]", "ONERROR")
        await page.select_option("[name=fate]", "failed")
        assert await shown() == ["Step 3 · broken"]
        assert (await page.evaluate("window.ran"), await page.locator("img").count()) == (None, 0)
        assert (errors, len(requests)) == ([], 1)


def test_points_of_a_thinned_curve_are_evenly_spaced():
    (chart,) = curves.charts({"step": step, "lag": step % 2} for step in range(690))
    assert {point[1] for point in chart["series"][0]["points"]} == {0.5}


def test_spike_in_a_long_curve_is_not_averaged_away():
    lines = [{"step": step, "grad_norm": 1000.0 if step == 777 else 1.0} for step in range(10_000)]
    (chart,) = curves.charts(lines)
    points = chart["series"][0]["points"]
    assert (len(points), max(point[3] for point in points)) == (500, 1000)


@pytest.mark.system
async def test_page_of_ten_thousand_steps_is_small_and_covers_the_whole_run(project):
    await lengthen(project, 10_000, groups_a_step=1)
    write_report(project.run, None, None, None)
    steps = [group["step"] for group in data_of(project.run)["groups"]]
    assert (project.run / "report.html").stat().st_size < 10**7
    assert ({step // 1000 for step in steps}, steps[0]) == (set(range(11)), 1)
