from asyncrl.monitoring.progress import Progress


def test_without_a_terminal_each_step_is_a_plain_line(capsys):
    with Progress(step=0, total_steps=12) as progress:
        progress.step({"step": 1, "reward": 0.25, "lag": 1.5, "elapsed": 10, "sampled_tokens": 500})
        progress.step({"step": 2, "reward": 0.5, "lag": 1.5, "elapsed": 20, "sampled_tokens": 500})
    assert capsys.readouterr().out.splitlines() == [
        "step 1/12  reward 0.25  lag 1.5",
        "step 2/12  reward 0.50 (trend +0.25)  lag 1.5  50 tokens/s  1m40s left",
    ]
