"""`asyncrl sweep`: its grid, its table, and how it resumes."""

from statistics import fmean

import pytest
from scipy import stats

from asyncrl.cli.sweep.grid import plan_trials
from asyncrl.cli.sweep.table import reasons_for_doubt, results_table
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import wait_until
from tests import commands
from tests.stage_project import CHATS


def test_grid_has_each_combination_once_for_each_seed_in_a_folder_of_its_own(project):
    varied = ["max_lag=0,1", 'sampling.stop=["a,b", "/"],["a,b", "?"],[]']
    trials = plan_trials(str(project.config), ["seed=5"], varied, seeds=2)
    settings = {(trial.config.max_lag, tuple(trial.config.sampling.stop), trial.config.seed) for trial in trials}
    stops = [("a,b", "/"), ("a,b", "?"), ()]
    assert settings == {(lag, stop, seed) for lag in (0, 1) for stop in stops for seed in (5, 6)}
    assert len({trial.folder for trial in trials}) == 12
    assert {trial.folder.parent for trial in trials} == {project.run}


@pytest.mark.parametrize(
    ("varied", "cause"),
    [
        ("max_lag=0,-1", "max_lag"),
        ("max_lag", "key=a,b"),
        ("max_lag=1,1", "twice"),
        ("optimizer.learning_rate=1e-3,0.001", "twice"),
        ("seed=1,2", "--seeds"),
        ("steps=3,", "never end"),
    ],
)
def test_bad_grid_is_refused_before_any_run(project, varied, cause):
    with pytest.raises(UserError, match=cause):
        plan_trials(str(project.config), [], [varied], seeds=1)


async def test_table_has_the_mean_and_students_interval_of_the_last_held_out_results(stage_project):
    stage_project.write(CHATS)
    settings = ["stage=sft", f"eval_data={stage_project.write([{'prompt': 'A', 'completion': 'B'}], 'held.jsonl')}"]
    trials = plan_trials(str(stage_project.config_file("sft")), settings, ["steps=2,3"], seeds=3)
    losses = []
    for trial in trials[::2]:
        lines = await stage_project.run("sft", *trial.overrides, run=trial.folder)
        losses.append(lines[-1]["eval_loss"])
    low, high = stats.ttest_1samp(losses, 0).confidence_interval()
    _, first, second = [" ".join(line.split()) for line in results_table(trials, trials[::2])]
    assert first == f"steps=2 held-out loss {fmean(losses):.4g} {low:.4g} to {high:.4g} 3"
    assert second == "steps=3 none - - 0"


async def test_runs_under_edited_code_are_named_as_unlike(project):
    trials = plan_trials(str(project.config), ["steps=1"], ["max_lag=0,1,2"], seeds=1)
    for trial in trials:
        if trial is trials[-1]:
            project.write_code("def reward(completion): return len(completion)")
        project.run = trial.folder
        await project.train(*trial.overrides)
    (reason,) = reasons_for_doubt(trials)
    assert reason.startswith("max_lag=2,seed=0 and max_lag=0,seed=0 differ in env.letters.code")


@pytest.mark.system
def test_sweep_that_is_stopped_goes_on_and_refuses_other_settings(project):
    arguments = "sweep", project.config, "--vary", "max_lag=0,1", "--seeds", "1"
    first_status = project.run / "max_lag=0,seed=0" / "status.json"
    with commands.running(*arguments, log=project.folder / "log") as sweep:
        wait_until((project.run / "max_lag=1,seed=0").exists)
        sweep.terminate()
        assert commands.exit_status(sweep) == 0
    written_at = first_status.stat().st_mtime

    result = commands.run(*arguments, cwd=project.folder)
    assert result.returncode == 0
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith("max_lag=")]
    assert [(row[0], row[-1]) for row in rows] == [("max_lag=0", "1"), ("max_lag=1", "1")]
    assert first_status.stat().st_mtime == written_at

    result = commands.run(*arguments, "group_size=2", cwd=project.folder)
    assert result.returncode == 1
    assert "group_size from 4 to 2" in result.stderr

    plan = project.run / "max_lag=0,seed=0" / "sweep.json"
    sound_plan = plan.read_text()
    plan.write_text(sound_plan[:100])
    result = commands.run(*arguments, cwd=project.folder)
    assert result.returncode == 0
    assert "sweep.json is missing or damaged" in result.stdout
    assert plan.read_text() == sound_plan
