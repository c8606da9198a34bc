"""The `asyncrl learner` command."""

from asyncrl.cli.arguments import ConfigOrRecipe, JsonLogs, Overrides
from asyncrl.cli.running import choose_log_format, continue_as_rank_zero, heavy_imports, serve
from asyncrl.config import load_config
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.output import tolerate_lost_output
from asyncrl.runtime.process import STOP_SECONDS


def command(source: ConfigOrRecipe, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Run the learner alone. Workers join it with `asyncrl rollout`."""
    choose_log_format(json_logs)
    config = load_config(source, overrides or [])
    tolerate_lost_output()
    continue_as_rank_zero(source, config.learner, STOP_SECONDS)
    say(f"Loading {config.model}.", "dim")
    with heavy_imports():
        from asyncrl.learner.service import run_learner

    serve(
        lambda stopping: run_learner(config, stopping.requested, stopping.tell_launcher),
        STOP_SECONDS,
        is_resumable=True,
    )
