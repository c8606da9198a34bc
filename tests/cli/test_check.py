"""`asyncrl check` names each data file's encoding, and shows its rows as they were saved."""

import csv

import pytest

from asyncrl.cli.check import check_any
from benchmarks.harness.runs import Project, command
from benchmarks.harness.tiny import CHATML, make_tokenizer, save_model
from tests import commands

WESTERN = ["Janet’s café sells pies, for £3.", "What is ½ of 20°?", "Plain."]
JAPANESE = ["日本の首都はどこですか。", "表を見て、ソートしてください。", "Plain."]

for_each_encoding = pytest.mark.parametrize(
    ("prompts", "saved_as", "read_as"),
    [(WESTERN, "utf-8", "utf-8"), (WESTERN, "cp1252", "cp1252"), (JAPANESE, "shift_jis", "cp932")],
    ids=["utf-8", "cp1252", "shift-jis"],
)


def write_csv(path, header, rows, encoding):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, dialect="excel").writerows([header, *rows])


def check(config, *overrides):
    """Returns the command's output, which must end with a verdict that has no reservation."""
    status, output, errors = commands.run("check", str(config), *overrides, cwd=config.parent)
    assert status == 0, errors
    assert output.endswith("The config is valid.\n")
    return output


@for_each_encoding
def test_rl_data_is_read_whole_and_its_encoding_is_printed(project, prompts, saved_as, read_as):
    write_csv(project.folder / "rows.csv", ["prompt"], [[prompt] for prompt in prompts], saved_as)

    output = check(project.config, "env.letters.data=rows.csv")

    assert f"rows.csv is read as {read_as}.\n" in output
    assert "3 training problems" in output
    for prompt in prompts:
        assert prompt in output


@for_each_encoding
def test_stage_data_is_read_whole_and_its_encoding_is_printed(stage_project, prompts, saved_as, read_as):
    first, second, plain = prompts
    # The command shows one row, which may be any, so each row has all of the text that is not ASCII.
    rows = [[f"{first} {number}", f"{second} {plain}"] for number in range(4)]
    write_csv(stage_project.folder / "rows.csv", ["prompt", "completion"], rows, saved_as)

    output = check(stage_project.config_file("sft"), "data=rows.csv")

    assert f"rows.csv is read as {read_as}.\n" in output
    assert "4 training rows" in output
    assert first in output
    assert f"«{second} {plain}" in output


def test_encoding_of_data_for_feedback_is_printed(stage_project):
    write_csv(stage_project.folder / "rows.csv", ["prompt"], [[prompt] for prompt in WESTERN], "cp1252")
    output = check(stage_project.config_file("feedback"), "data=rows.csv", "stage=feedback")
    assert "rows.csv is read as cp1252.\n" in output
    assert "3 rows" in output


async def test_trial_reply_is_graded_as_an_answer_where_the_prompt_opens_reasoning(tmp_path, capsys):
    model = save_model(tmp_path / "model")
    make_tokenizer(CHATML.replace("assistant\n", "assistant\n<think>\n")).save_pretrained(model)
    project = Project(tmp_path, model)
    project.write_code("def reward(completion): return float(completion == '42')")

    await check_any(str(project.config), [])

    output = " ".join(capsys.readouterr().out.split())
    assert 'the reply "42" scores 1.' in output
    assert "sampling.max_tokens" in output


def test_text_that_the_terminal_lacks_is_printed_as_escapes(project, monkeypatch):
    project.write_rows([{"prompt": "A café."}])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")

    result = command("check", project.config)

    assert result.returncode == 0, result.stderr
    assert r"A caf\xe9." in result.stdout
