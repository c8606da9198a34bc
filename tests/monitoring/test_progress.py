from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.terminal import say


def test_without_a_terminal_each_step_is_a_plain_line(capsys):
    with Progress(0, 12) as progress:
        for step in (1, 2):
            progress.step({"step": step, "reward": step / 4, "lag": 1.5, "elapsed": 10 * step, "sampled_tokens": 500})
    assert capsys.readouterr().out.splitlines() == [
        "step 1/12  reward 0.25  lag 1.5",
        "step 2/12  reward 0.50 (trend +0.25)  lag 1.5  50 tokens/s  1m40s left",
    ]


def test_models_text_cannot_drive_the_terminal(capsys):
    say("\x1b[2J[bold]\ud800")
    assert capsys.readouterr().out == "\\x1b[2J[bold]\\ud800\n"
