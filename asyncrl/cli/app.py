"""The commands. Each imports what it needs when it runs, so that `--help` is quick and loads no torch."""

import asyncio
import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.running import choose_output, exit_now, part_from_other_ranks, report_failure, serve, train_stage
from asyncrl.config import load_config, override_rollout
from asyncrl.config.loading import load_as, read_tree
from asyncrl.config.services import Learner, Rollout
from asyncrl.config.stages import (
    ConstitutionalConfig,
    DpoConfig,
    FeedbackConfig,
    OfflineConfig,
    RewardModelConfig,
    SftConfig,
)
from asyncrl.config.validation import validate
from asyncrl.monitoring.terminal import JSON_LOGS, printable, say, start_logging
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import tolerate_lost_output
from asyncrl.runtime.process import ADDRESS_FOLLOWS, STOP_SECONDS

app = typer.Typer(
    help="Asynchronous reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or a recipe such as arithmetic.")]
File = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as optimizer.learning_rate=1e-4.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", help=f"Write the output as lines of JSON, as {JSON_LOGS}=1 does.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ADAPTER = 'A PEFT folder, a run\'s folder, "base" or "start"; or of the run that is named, "latest", "best" or a step.'


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False) -> None:
    if version:
        say(f"asyncrl {importlib.metadata.version('asyncrl')}")
        raise typer.Exit


@app.command()
def train(source: Source, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Run a learner and its workers on this machine. The same command again resumes."""
    from asyncrl.cli import launch

    choose_output(json_logs)
    tolerate_lost_output()
    serve(lambda stopping: launch.train(source, overrides or [], stopping), 2 * STOP_SECONDS)


@app.command()
def learner(source: Source, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Run the learner alone. Workers join it with `asyncrl rollout`."""
    choose_output(json_logs)
    config = load_config(source, overrides or [])
    tolerate_lost_output()
    part_from_other_ranks(config.learner, STOP_SECONDS)
    say(f"Loading {config.model}.", "dim")
    from asyncrl.learner.service import run_learner

    serve(lambda stopping: run_learner(config, stopping.requested, stopping.tell_launcher), STOP_SECONDS)


@app.command()
def rollout(
    address: Annotated[str, typer.Option("--learner", metavar="tcp://HOST:PORT", help="Where the learner listens.")],
    key: Annotated[Path, typer.Option(metavar="FILE", help="The worker.key from the learner's run folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[rollout.KEY=VALUE]...")] = None,
    json_logs: JsonLogs = False,
) -> None:
    """Run a worker, which samples and scores episodes for a learner."""
    from asyncrl.protocol.keys import WorkerKey

    choose_output(json_logs)
    if address == ADDRESS_FOLLOWS:
        importlib.import_module("asyncrl.rollout.worker")
        if not (address := sys.stdin.read()):  # the launcher has gone
            return
    _require_address(address)
    override_rollout(Rollout(), overrides or [])
    tolerate_lost_output()
    worker_key = WorkerKey.await_file(key)
    say(f"Joining {address}.", "dim")
    from asyncrl.rollout.worker import run_worker

    serve(lambda stopping: run_worker(address, worker_key, overrides or [], stopping.requested), STOP_SECONDS / 2)


@app.command()
def sft(source: File, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Fine-tune on chats, or on prompts and their replies."""
    train_stage(SftConfig, source, overrides, json_logs)


@app.command()
def dpo(source: File, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Train on chosen and rejected replies."""
    train_stage(DpoConfig, source, overrides, json_logs)


@app.command()
def reward_model(source: File, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Learn a reward from comparisons, labels or ratings."""
    train_stage(RewardModelConfig, source, overrides, json_logs)


@app.command()
def offline(source: File, overrides: Overrides = None, json_logs: JsonLogs = False) -> None:
    """Train on an earlier run's rollouts, or on scored replies."""
    train_stage(OfflineConfig, source, overrides, json_logs)


@app.command()
def feedback(source: File, overrides: Overrides = None) -> None:
    """Sample pairs for people or a judge to compare, or rate comments."""
    config = load_as(FeedbackConfig, source, overrides or [])
    from asyncrl.datagen.command import write

    serve(lambda stopping: write(config, stopping.requested), STOP_SECONDS)


@app.command()
def constitutional(source: File, overrides: Overrides = None) -> None:
    """Critique and revise replies by principles, into data for SFT and DPO."""
    config = load_as(ConstitutionalConfig, source, overrides or [])
    from asyncrl.datagen.command import write

    serve(lambda stopping: write(config, stopping.requested), STOP_SECONDS)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a small working project to edit: a config, data and a reward."""
    from asyncrl.cli.scaffold import create_project

    say(f"Wrote {', '.join(create_project(folder))} in {folder}. Next:")
    for command in ("check", "train"):
        say(f"  asyncrl {command} {shlex.quote(str(folder / 'config.toml'))}")


@app.command()
def keygen(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder for keys, or a run's folder.")],
    worker: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Write NAME.key, and admit it.")] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Admit that key no longer.")] = None,
) -> None:
    """Make learner.key and worker.key ahead of a run, or add and revoke workers' keys, also while it runs."""
    from asyncrl.protocol.keys import issue_key, revoke_key

    for name in revoke or []:
        revoke_key(folder, name)
        say(f"Revoked {name} in {folder / 'learner.key'}.")
    for name in worker or ([] if revoke else ["worker"]):
        say(f"Wrote {issue_key(folder, name)}, which {folder / 'learner.key'} admits.")


@app.command()
def check(source: Source, overrides: Overrides = None) -> None:
    """Validate a config, and show its problems as they are read. Loads no weights."""
    read_tree(source, overrides or [])  # its faults come before the imports' wait
    from asyncrl.cli.check import check_any

    serve(lambda stopping: check_any(source, overrides or []), 0)


@app.command()
def grade(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="math, match, code, file.py:name or module:name.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Problems, each with a completion.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in its table.")] = None,
) -> None:
    """Score given completions: a JSON line for each row, with its reward. Needs no model."""
    from asyncrl.cli.grade import grade

    serve(lambda stopping: grade(kind, file, overrides or []), 0)


@app.command()
def sample(
    run: Run,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Shown before the prompt.")] = None,
    base: Annotated[bool, typer.Option("--base", help="Use the model without the adapter.")] = False,
    count: Annotated[int, typer.Option("--samples", "-n", min=1, help="How many replies.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="By default, as in training.")] = None,
    env: Annotated[str | None, typer.Option(help="Whose system prompt and limits. By default, the first's.")] = None,
) -> None:
    """Ask the trained model."""
    from asyncrl.cli.sample import sample

    replies = sample(
        run, prompt, image or [], env=env, count=count, temperature=temperature, max_tokens=max_tokens, base=base
    )
    say("\n---\n".join(asyncio.run(replies)))


@app.command()
def rollouts(run: Run) -> None:
    """Print a JSON line for each problem: its fate, its rewards and its replies."""
    from asyncrl.cli.report.rollouts import rollouts

    for line in rollouts(run):
        print(json.dumps(line))


@app.command()
def status(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run's folder.")] = None,
    address: Annotated[str | None, typer.Option("--learner", metavar="tcp://HOST:PORT", help="Ask it instead.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="A worker's key, with --learner.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's progress, its workers, and what holds it back."""
    from asyncrl.cli.status import of_folder, of_learner
    from asyncrl.protocol.keys import WorkerKey

    if run and not (address or key):
        found = of_folder(run)
    elif address and key and not run:
        _require_address(address)
        found = asyncio.run(of_learner(address, WorkerKey.read(key)))
    else:
        raise UserError("Name a run's folder, or else both --learner and --key.")
    print(json.dumps(found.model_dump() | {"advice": found.advice}) if as_json else printable("\n".join(found.lines())))


@app.command()
def report(
    run: Run,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, report.html in the run.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="FIRST-LAST", help="Transcripts only of these steps.")] = None,
    env: Annotated[str | None, typer.Option(help="Transcripts only of this environment.")] = None,
) -> None:
    """Write one HTML page, which works offline: curves, a timeline and transcripts."""
    from asyncrl.cli.report.page import write_report

    say(write_report(run, output, steps, env))


@app.command("eval")
def evaluate(
    source: Annotated[str, typer.Argument(metavar="RUN|CONFIG", help="Whose model and environments to use.")],
    overrides: Overrides = None,
    adapter: Annotated[
        str | None, typer.Option(help=f"{ADAPTER} By default a run's latest, or where a config starts.")
    ] = None,
    against: Annotated[str | None, typer.Option(help="A second one, for a paired comparison.")] = None,
    env: Annotated[list[str] | None, typer.Option(help="By default, all that have held-out problems.")] = None,
    samples: Annotated[int, typer.Option("--samples", "-n", min=1, help="For each problem.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="By default eval's; for -n above 1, sampling's.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many problems.")] = None,
    pass_at: Annotated[float, typer.Option(help='The reward, or its part "correct", that is a pass.')] = 1.0,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a JSON line for each sample.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure an adapter or the base model on held-out problems, or compare two."""
    from asyncrl.cli.evaluate.command import Request, evaluate

    request = Request(source, overrides or [], adapter, against, env or [], samples, temperature, limit, pass_at)
    serve(lambda stopping: evaluate(request, output, as_json, stopping.requested), STOP_SECONDS / 2)


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
    adapter: Annotated[str, typer.Option(help='"latest", "best", or the step of a checkpoint.')] = "latest",
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, with the adapter added in.")] = False,
    dtype: Annotated[str, typer.Option(help="Of a merged model: float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Write a PEFT folder or a merged model, with its tokenizer and a model card."""
    from asyncrl.cli.export.command import export

    say(export(run, folder, adapter, merge, dtype))


@app.command()
def rollback(run: Run, step: Annotated[int | None, typer.Argument(metavar="[STEP]")] = None) -> None:
    """Take a stopped run back to an earlier checkpoint. Without a step, list its checkpoints."""
    from asyncrl.cli.rollback import list_checkpoints, roll_back

    list_checkpoints(run) if step is None else roll_back(run, step)


def main() -> None:
    start_logging()
    try:
        app(prog_name="asyncrl")
    except Exception as error:
        exit_now(report_failure(error))


def _require_address(address: str) -> None:
    try:
        validate(Learner, {"listen": address})
    except UserError:
        raise UserError(f'--learner is "{address}". Write it as tcp://HOST:PORT.') from None
