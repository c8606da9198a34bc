"""The `asyncrl train` command."""

from asyncrl.cli.arguments import ConfigOrRecipe, JsonLogs, Overrides
from asyncrl.cli.running import choose_log_format, serve
from asyncrl.runtime.output import tolerate_lost_output
from asyncrl.runtime.process import STOP_SECONDS


def command(source: ConfigOrRecipe, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Run a learner and its workers on this machine. The same command again resumes."""
    from asyncrl.cli import launch

    choose_log_format(json_logs)
    tolerate_lost_output()
    serve(lambda stopping: launch.train(source, overrides or [], stopping), 2 * STOP_SECONDS)
