import json

from asyncrl.monitoring.terminal import say
from tests.commands import run


def test_escape_sequences_and_markup_are_printed_as_plain_text(capsys):
    say("\x1b[2J[bold]\ud800")
    assert capsys.readouterr().out == "\\x1b[2J[bold]\\ud800\n"


async def test_json_logs_are_json_throughout_and_carry_each_steps_metrics(project, monkeypatch, capsys):
    monkeypatch.setenv("ASYNCRL_JSON_LOGS", "1")
    lines = await project.train()
    records = [json.loads(text) for text in capsys.readouterr().out.splitlines()]
    logged_rewards = [record["metrics"]["reward"] for record in records if "metrics" in record]
    assert logged_rewards == [line["reward"] for line in lines]


def test_error_is_json_on_stderr_with_json_logs(project):
    finished = run("learner", "nothing.toml", "--json-logs", cwd=project.folder)
    assert finished.returncode == 1
    assert json.loads(finished.stderr)["level"] == "error"
