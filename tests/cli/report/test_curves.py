from asyncrl.cli.report import curves


def only_curve(lines):
    """Returns the points of the one curve, each as [step, mean, minimum, maximum]."""
    (chart,) = curves.charts(lines)
    (series,) = chart["series"]
    return series["points"]


def test_every_bucket_of_a_long_curve_has_the_same_width():
    points = only_curve({"step": step, "lag": step % 2} for step in range(690))
    assert {mean for _, mean, _, _ in points} == {0.5}


def test_spike_in_a_long_curve_is_not_averaged_away():
    points = only_curve({"step": step, "grad_norm": 1000.0 if step == 777 else 1.0} for step in range(10_000))
    assert len(points) == 500
    assert max(maximum for *_, maximum in points) == 1000


def test_environments_own_metric_gets_a_chart_with_its_held_out_values():
    (chart,) = curves.charts([{"step": 1, "env/sums/metrics/a/b": 1, "eval_env/sums/metrics/a/b": 0}])
    assert chart["title"] == "sums: a/b"
    assert [series["name"] for series in chart["series"]] == ["training", "held out"]
