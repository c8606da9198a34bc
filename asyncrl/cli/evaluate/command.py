"""From what was asked to the printed result."""

import asyncio
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

from asyncrl.cli.evaluate.playing import Sample, play_all
from asyncrl.cli.evaluate.results import Results
from asyncrl.cli.evaluate.statistics import compare
from asyncrl.config import Config, load_config
from asyncrl.envs.environment import Environment
from asyncrl.envs.sources import Source, longest_prompt
from asyncrl.models.base import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import printable
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.tasks import first_of
from asyncrl.session.start import load_matching_adapter, without_reward_head
from asyncrl.store.folder import RunFolder

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Request:
    source: str
    overrides: Sequence[str]
    adapter: str | None
    against: str | None
    envs: Sequence[str]
    samples: int
    temperature: float | None
    limit: int | None
    threshold: float


async def evaluate(request: Request, output: Path | None, as_json: bool, stop: asyncio.Event) -> int:
    """Gives 1 if an environment has no result."""
    with ExitStack() as stack:
        result = stack.enter_context(os.fdopen(os.dup(1), "w"))
        os.dup2(2, 1)  # progress, and what a reward prints, are no part of the result
        if (found := await first_of(_evaluate(request, output, stack), stop.wait())) is True:
            return 1
        print(json.dumps({"envs": found}) if as_json else printable("\n".join(_lines(found))), file=result)
    return int(any(each["reward"] is None for env in found.values() for each in env["results"]))


async def _evaluate(request: Request, output: Path | None, stack: ExitStack) -> dict[str, Any]:
    run = RunFolder.existing(Path(request.source)) if RunFolder(request.source).ledger.exists() else None
    if not run and Path(request.source).is_dir():
        raise UserError(
            f"{request.source} is no run's folder. Name a run or a config, and other weights with --adapter."
        )
    if run and not isinstance(run.read_config(), Config):
        raise UserError(
            f"{request.source} has no environments. Name a config that has, with --adapter {request.source}"
        )
    config = load_config(str(run.config) if run else request.source, request.overrides)
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, pick_device(config.rollout))})
    names = [request.adapter or ("latest" if run else config.adapter or "base"), *filter(None, [request.against])]
    files = ModelFiles.of(config, config.rollout.model_path)
    start = (str(run.start) if run and run.start.exists() else config.adapter) or "base"
    places = [start if name == "start" else name for name in names]
    weights = [
        None if place == "base" else without_reward_head(load_matching_adapter(place, files, run)) for place in places
    ]
    config, sources, context = await _open(config, files, request)
    samples = stack.enter_context(_opened(output)) if output else None
    results = [{env: Results(request.threshold) for env in sources} for _ in names]
    for name, chosen, each in zip(names, weights, results, strict=True):
        take = _taker(name, each, request.samples * sum(source.count for source in sources.values()), samples)
        own = config.model_copy(update={"lora": chosen.lora()}) if chosen else config
        await play_all(own, files, sources, context, chosen.adapter if chosen else None, request.samples, take)
    found = {}
    for env in sources:
        comparison = compare(results[0][env].means, results[1][env].means) if request.against else None
        found[env] = {
            "samples": request.samples,
            "temperature": config.eval.temperature,
            "results": [
                {"adapter": n, **each[env].summary(request.samples)} for n, each in zip(names, results, strict=True)
            ],
            "comparison": comparison and asdict(comparison),
        }
    return found


async def _open(config: Config, files: ModelFiles, request: Request) -> tuple[Config, dict[str, Source], int]:
    """Gives the config with the temperature decided, the held-out problems, and the context that they need."""
    for name in set(request.envs) - config.env.keys():
        raise UserError(f'There is no environment "{name}". {suggestion(name, config.env)}')
    usual = config.eval.temperature or config.sampling.temperature * (request.samples > 1)
    if not math.isfinite(temperature := usual if request.temperature is None else request.temperature):
        raise UserError("--temperature must be a number.")
    if temperature == 0 and request.samples > 1:
        log.warning("At temperature 0 the samples of a problem are all alike, unless its environment has chance in it.")
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"temperature": temperature})})
    sources, context = {}, 1
    for name in request.envs or config.env:
        env = await Environment.load(name, config, files)
        if (problems := env.open_problems(held_out=True)) and problems.indices:
            sources[name] = replace(Source(env, problems, True), limit=request.limit or config.eval.limit or None)
            context = max(context, await longest_prompt(sources[name], files) + env.sampling.max_tokens)
        elif request.envs or (name == list(config.env)[-1] and not sources):
            raise UserError(f"env.{name} has no held-out problems. Name some: env.{name}.eval_data=FILE")
    return config, sources, min(context, files.context)


def _opened(output: Path) -> IO[str]:
    try:
        return output.open("x", buffering=1)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name a new file.") from None


def _taker(name: str, results: Mapping[str, Results], total: int, file: IO[str] | None) -> Callable[[Sample], None]:
    done, said = 0, time.monotonic()

    def take(sample: Sample) -> None:
        nonlocal done, said
        results[sample.env].add(sample)
        if file:
            file.write(json.dumps({"adapter": name, **_record(sample)}) + "\n")
        if (done := done + 1) == total or time.monotonic() - said > _PROGRESS_SECONDS:
            said = time.monotonic()
            log.info("%s: %d of %d samples", name, done, total)

    return take


def _record(sample: Sample) -> dict[str, Any]:
    episodes = sample.outcome.episodes if isinstance(sample.outcome, Group) else []
    return {
        "env": sample.env,
        "index": sample.index,
        "sample": sample.number,
        "problem": sample.row,
        "rewards": [episode.reward for episode in episodes],
        "text": [episode.text for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
        "reason": getattr(sample.outcome, "reason", None),
    }


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    for env, each in found.items():
        samples = f"{each['samples']} sample{'s' * (each['samples'] > 1)}"
        yield f"env.{env}: {samples} a problem, at temperature {each['temperature']:g}"
        for result in each["results"]:
            yield f"  {result['adapter']}"
            if result["reward"]:
                yield f"    reward {_interval(result['reward'])} on {result['problems']} problems"
                yield "    " + "  ".join(f"pass@{k} {share:.3f}" for k, share in result["pass_at"].items())
                own = [f"{name} {value:.3g}" for name, value in result["metrics"].items()]
                yield "    " + ", ".join(
                    [f"{result['reply_tokens']:.1f} tokens a reply", f"{result['truncated']:.0%} cut", *own]
                )
            if result["failed"]:
                yield f"    warning: {result['failed']} samples failed, and are left out. The first:"
                yield f"    {result['first_failure']}"
        if paired := each["comparison"]:
            counts = f"better on {paired['better']} problems, worse on {paired['worse']}, equal on {paired['equal']}"
            yield f"  Difference {_interval(paired['difference'], '+')}, p = {paired['p_value']:.2g}: {counts}"


def _interval(estimate: Mapping[str, Any], sign: str = "") -> str:
    span = (
        ""
        if estimate["low"] is None
        else f" (95% interval {estimate['low']:{sign}.3f} to {estimate['high']:{sign}.3f})"
    )
    return f"{estimate['mean']:{sign}.3f}{span}"
