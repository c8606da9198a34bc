"""Runs `asyncrl eval`: finds the weights and the problems that were asked for, samples them, and prints the result."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from asyncrl.cli.evaluate.output import sample_record, text_lines
from asyncrl.cli.evaluate.results import EnvResults
from asyncrl.cli.evaluate.sampling import Sample, sample_problems
from asyncrl.cli.evaluate.statistics import compare
from asyncrl.cli.running import reserve_stdout
from asyncrl.config import Config, load_config
from asyncrl.envs.environment import Environment
from asyncrl.envs.sources import Source, longest_prompt
from asyncrl.models.device import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.monitoring.terminal import printable
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.tasks import first_of
from asyncrl.session.first_release import with_first_release_prompts, with_first_release_tools
from asyncrl.session.start import load_matching_adapter
from asyncrl.store.folder import RunFolder

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class EvalRequest:
    """The command's arguments."""

    source: str
    overrides: Sequence[str]
    adapter: str | None
    against: str | None
    envs: Sequence[str]
    samples: int
    temperature: float | None
    limit: int | None
    pass_threshold: float
    output: Path | None


class _Recorder:
    """Takes the samples of one set of weights: scores them, writes them to the `--output` file, and logs progress."""

    def __init__(self, name: str, request: EvalRequest, sources: Mapping[str, Source], file: IO[str] | None) -> None:
        self.name = name
        self.results = {env: EnvResults(env, request.pass_threshold) for env in sources}
        self._file = file
        self._total = request.samples * sum(source.count for source in sources.values())
        self._done = 0
        self._logged_at = time.monotonic()

    def add(self, sample: Sample) -> None:
        self.results[sample.env].add(sample)
        if self._file:
            record = sample_record(self.name, sample)
            self._file.write(json.dumps(record) + "\n")
        self._done += 1
        if self._done == self._total or time.monotonic() - self._logged_at > _PROGRESS_SECONDS:
            log.info("%s: %d of %d samples", self.name, self._done, self._total)
            self._logged_at = time.monotonic()


async def evaluate(request: EvalRequest, as_json: bool, stop: asyncio.Event) -> int:
    """Prints the results. Returns the exit status: 1 if it was stopped, or if an environment has no result."""
    with reserve_stdout() as stdout:
        reports = await first_of(_measure(request), stop.wait())
        if reports is True:  # That is the result of `stop.wait()`.
            return 1
        if as_json:
            print(json.dumps({"envs": reports}), file=stdout)
        else:
            text = "\n".join(text_lines(reports))
            print(printable(text), file=stdout)
    for report in reports.values():
        if any(result["reward"] is None for result in report["results"]):
            return 1
    return 0


async def _measure(request: EvalRequest) -> dict[str, Any]:
    """Samples with each set of weights in turn, and returns a report for each environment."""
    run = _find_run(request.source)
    config = load_config(str(run.config) if run else request.source, request.overrides)
    device = pick_device(config.rollout)
    files = ModelFiles.from_config(config, config.rollout.model_path)
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, device, files.config)})
    if run:
        config = with_first_release_prompts(with_first_release_tools(config, files, run), run)
    names = _adapter_names(request, config, run)
    adapters = [_load_adapter(name, config, files, run) for name in names]
    _require_known_envs(request, config)
    config = _with_temperature(request, config)
    sources, context = await _open_held_out(request, config, files)

    recorders = []
    with _open_output(request.output) as file:
        for name, stored in zip(names, adapters, strict=True):
            recorder = _Recorder(name, request, sources, file)
            recorders.append(recorder)
            await sample_problems(
                config.model_copy(update={"lora": stored.lora(files)}) if stored else config,
                files,
                sources,
                adapter=stored.adapter if stored else None,
                context=context,
                samples=request.samples,
                on_sample=recorder.add,
            )
    return {env: _report(env, recorders, request.samples, config.eval.temperature) for env in sources}


def _find_run(source: str) -> RunFolder | None:
    """Returns the RL run that `source` names, or None if it names a config."""
    RunFolder(source).require_ledger_if_run()
    if not RunFolder(source).ledger.exists():
        if Path(source).is_dir():
            raise UserError(f"{source} is no run's folder. Name a run or a config, and other weights with --adapter.")
        return None
    run = RunFolder.existing(Path(source))
    if not isinstance(run.read_config(), Config):
        raise UserError(f"{source} has no environments. Name a config that has, with --adapter {source}")
    return run


def _adapter_names(request: EvalRequest, config: Config, run: RunFolder | None) -> list[str]:
    """Returns the name of the weights to measure, and then that of the weights to compare them with, if any."""
    default = "latest" if run else config.adapter or "base"
    names = [request.adapter or default]
    if request.against:
        names.append(request.against)
    return names


def _load_adapter(name: str, config: Config, files: ModelFiles, run: RunFolder | None) -> StoredAdapter | None:
    """Returns the adapter that `--adapter` or `--against` names, or None for the base model."""
    if name == "start":
        name = str(run.start) if run and run.start.exists() else config.adapter or "base"
    if name == "base":
        return None
    return load_matching_adapter(name, files, run).without_reward_head()


def _require_known_envs(request: EvalRequest, config: Config) -> None:
    for name in request.envs:
        if name not in config.env:
            raise UserError(f'There is no environment "{name}". {suggestion(name, config.env)}')


def _with_temperature(request: EvalRequest, config: Config) -> Config:
    """Returns the config with `eval.temperature` set to the temperature to sample at."""
    if request.temperature is not None:
        temperature = request.temperature
    elif request.samples > 1:
        temperature = config.eval.temperature or config.sampling.temperature
    else:
        temperature = config.eval.temperature or 0.0
    if not math.isfinite(temperature):
        raise UserError("--temperature must be a number.")
    if temperature == 0 and request.samples > 1:
        log.warning("At temperature 0 the samples of a problem are all alike, unless its environment has chance in it.")
    eval_settings = config.eval.model_copy(update={"temperature": temperature})
    return config.model_copy(update={"eval": eval_settings})


async def _open_held_out(request: EvalRequest, config: Config, files: ModelFiles) -> tuple[dict[str, Source], int]:
    """Returns the held-out problems by environment, and the context in tokens that they need.

    An environment without any is an error if it was asked for by name, or if no other has any either.
    """
    limit = request.limit or config.eval.limit or None
    last_env = list(config.env)[-1]
    sources: dict[str, Source] = {}
    context = 1
    for name in request.envs or config.env:
        env = await Environment.load(name, config, files)
        problems = env.open_problems(held_out=True)
        if env.settings.kind == "prompts":
            if request.envs or (name == last_env and not sources):
                raise UserError(f"env.{name} has no reward to measure. See eval_teacher_kl in the run's metrics.jsonl.")
        elif problems and problems.indices:
            sources[name] = Source(env, problems, held_out=True, limit=limit)
            prompt_tokens = await longest_prompt(sources[name], files)
            context = max(context, prompt_tokens + env.sampling.max_tokens)
        elif request.envs or (name == last_env and not sources):
            raise UserError(f"env.{name} has no held-out problems. Name some: env.{name}.eval_data=FILE")
    return sources, min(context, files.context)


def _open_output(path: Path | None) -> AbstractContextManager[IO[str] | None]:
    """Creates the `--output` file, if one was asked for. It never replaces a file."""
    if path is None:
        return nullcontext()
    try:
        return path.open("x", buffering=1)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name a new file.") from None


def _report(env: str, recorders: Sequence[_Recorder], samples: int, temperature: float) -> dict[str, Any]:
    """Returns the fields that `--json` prints for one environment."""
    comparison = None
    if len(recorders) == 2:
        ours, theirs = (recorder.results[env].problem_rewards() for recorder in recorders)
        comparison = compare(ours, theirs)
    return {
        "samples": samples,
        "temperature": temperature,
        "results": [{"adapter": recorder.name, **recorder.results[env].summary(samples)} for recorder in recorders],
        "comparison": asdict(comparison) if comparison else None,
    }
