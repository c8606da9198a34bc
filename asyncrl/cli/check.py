"""`asyncrl check`: the config validated and the problems shown as the model will see them, with no weights loaded."""

import asyncio
import json
import math
import shlex
import shutil
import textwrap
import time
from collections.abc import Sequence
from itertools import islice

import torch

from asyncrl.cli.check_stage import check_stage, likely_stage
from asyncrl.config import Config
from asyncrl.config.loading import load_as, read_tree, stage_of
from asyncrl.config.placement import place
from asyncrl.config.services import SGLang
from asyncrl.config.stages import STAGES, StageConfig
from asyncrl.datagen.command import check_writing
from asyncrl.engines.choice import uses_sglang
from asyncrl.engines.sglang.flags import adapter_slots
from asyncrl.engines.sglang.inspection import require_servable
from asyncrl.envs.aux_models.provider import NeedsWeights
from asyncrl.envs.numbered import Numbered
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.envs.sources import Source
from asyncrl.images.chunks import shown
from asyncrl.images.rows import abridged
from asyncrl.learner.service import preflight
from asyncrl.models.base import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.monitoring.sinks import missing_sinks
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError, first_cause, shortened
from asyncrl.session.start import find_start, shaped_like
from asyncrl.training.budget import is_sharded, lanes, token_budget
from asyncrl.training.logprobs import GPU_LOGITS
from asyncrl.types import BASE_VERSION, Completion

_SHOWN, _SHOWN_CHARACTERS = 3, 1000
_CHECKED, _CHECKING_SECONDS = 10_000, 60
_TRIAL_REPLY, _TRIAL_SECONDS = "42", 60


async def check_any(source: str, overrides: Sequence[str]) -> None:
    stated = stage_of(read_tree(source, overrides))
    if (stage := stated or likely_stage(source, overrides)) not in (stated, "rl"):
        say(f"Checking it for `asyncrl {stage}`. For another command, add such as stage=reward-model.", "dim")
    match config := load_as(STAGES[stage], source, overrides):
        case Config():
            await check(config)
        case StageConfig():
            await check_stage(config)
        case _:
            check_writing(config)


async def check(config: Config) -> None:
    files, sources = await preflight(config)
    config = shaped_like(find_start(config, files), config, files)
    say(f"Model {config.model}: {files.config.model_type}, with a context of {files.context} tokens.")
    unusable, is_unscored, longest = 0, False, sources.context
    for name, source in sources.train.items():
        trained: set[tuple[int, ...]] = set()
        for each in filter(None, (source, sources.held_out.get(name))):
            prompts, faults, has_failed = await _inspect(each, files)
            unusable, is_unscored = unusable + faults, is_unscored or has_failed
            longest = max(longest, min(files.context, max(map(len, prompts), default=1) + each.env.sampling.max_tokens))
            if not each.held_out:
                trained = set(prompts)
            elif not isinstance(each.problems, Numbered) and (shared := sum(prompt in trained for prompt in prompts)):
                say(f"  warning: {shared} of these held-out prompts are also among the training problems.", "yellow")
    _show_engine(config, files)
    _show_needs(config, files, longest)
    for warning in missing_sinks(config).values():
        say(f"warning: {warning}", "yellow")
    buts = [f"{unusable} problems would be skipped"] * bool(unusable) + ["scoring failed here"] * is_unscored
    say(f"\nThe config is valid, but {', and '.join(buts)}." if buts else "\nThe config is valid.")


async def _inspect(source: Source, files: ModelFiles) -> tuple[list[tuple[int, ...]], int, bool]:
    """Gives the prompts, the number of problems that have none, and whether scoring failed."""
    env, checked = source.env, min(source.count, 100 if isinstance(source.problems, Numbered) else _CHECKED)
    extent = f", of which the first {checked} are checked" if checked < source.count else ""
    use = "held-out" if source.held_out else "training"
    say(f"\nenv.{env.name} ({env.settings.kind}): {source.count} {use} problems{extent}.", "bold")
    prompts, faults, usable = [], [], 0
    if env.settings.follow and not source.held_out:
        say(f"  Rows that are added to {env.settings.data} are taken up while the run goes on.")
        if not checked:
            return [], 0, False
    deadline = time.monotonic() + _CHECKING_SECONDS
    for count, index in enumerate(islice(source.indices, checked)):
        if time.monotonic() > deadline:
            say(f"  After {_CHECKING_SECONDS} s only the first {count} have been checked. The rest are left.")
            break
        try:
            prompts.append(tuple(map(int, await source.first_prompt(index, files))))
        except Exception as error:
            faults.append(f"{source.problems.where(index)}: {env.explain(error)}")
            continue
        if len(prompts) <= _SHOWN:
            row = abridged(json.dumps(source.problems.row(index), ensure_ascii=False))
            say(f"  {source.problems.where(index)}: {shortened(row, _SHOWN_CHARACTERS)}")
        if len(prompts) == 1:
            usable = index
            say(
                textwrap.indent(
                    shortened(shown(prompts[0], files.tokenizer.decode), _SHOWN_CHARACTERS).rstrip("\n"),
                    "    | ",
                    lambda _: True,
                )
            )
    if not prompts:
        raise UserError(f"env.{env.name} has no usable {use} problem. {faults[0]}")
    lengths = [len(prompt) for prompt in prompts]
    say(f"  Prompts have {min(lengths)} to {max(lengths)} tokens, and replies up to {env.sampling.max_tokens}.")
    if cramped := sum(length + env.sampling.max_tokens > files.context for length in lengths):
        say(f"  warning: after {cramped} prompts the context cuts replies shorter than that.", "yellow")
    is_unscored = await _try_scoring(source, usable, files)
    for fault in faults[:10]:
        say(f"  warning: {fault}", "yellow")
    if len(faults) > 10:
        say(f"  warning: and {len(faults) - 10} more.", "yellow")
    return prompts, len(faults), is_unscored


async def _try_scoring(source: Source, index: int, files: ModelFiles) -> bool:
    """Says whether it failed. The episodes' replies differ, or a judge would not be asked."""

    async def policy(episode: int, *_: object) -> Completion:
        text = _TRIAL_REPLY if episode % 2 == 0 else "7"
        tokens = [*files.tokenizer.encode(text, add_special_tokens=False), *sorted(files.end_tokens)[:1]]
        return Completion(tokens, [0.0] * len(tokens), [BASE_VERSION] * len(tokens), "stop")

    env, where = source.env, source.problems.where(index)
    try:
        async with env.running(), asyncio.timeout(min(env.settings.timeout, _TRIAL_SECONDS)):
            played, _ = await play_group(
                env.builder(index, source.row_json(index), source.held_out), policy, env.budget(files.context)
            )
        played = shaped(played, env.settings, env.sampling.max_tokens)
        steps = played.trajectories_G[0].transitions
        parts = [
            f"{name} {value:g}" for name, value in ((steps[-1].metrics if steps else {}) | played.metrics_G[0]).items()
        ]
        details = f" over {len(steps)} turns" * (len(steps) > 1) + f" ({', '.join(parts)})" * bool(parts)
        say(f'  On {where}, the reply "{_TRIAL_REPLY}" scores {played.get_total_rewards()[0]:g}{details}.')
    except Exception as error:
        if isinstance(first_cause(error), NeedsWeights):
            say(f"  Scoring was not tried: {first_cause(error)}")
            return False
        reason = "it took too long." if isinstance(error, TimeoutError) else env.explain(error)
        say(f'  warning: on {where}, the reply "{_TRIAL_REPLY}" could not be scored: {reason}', "yellow")
        return True
    return False


def _show_engine(config: Config, files: ModelFiles) -> None:
    """Only warnings, because workers on other machines may have what this one lacks."""
    rollout = config.rollout
    try:
        if not uses_sglang(rollout):
            say("\nWorkers here would sample with the embedded engine.")
            if rollout.url or rollout.sglang != SGLang():
                say("  warning: it does not use rollout.url or [rollout.sglang]. See rollout.engine.", "yellow")
            return
        say(f"\nWorkers here would sample with SGLang, {f'at {rollout.url}' if rollout.url else 'which they start'}.")
        require_servable(files, config.lora)
        if not rollout.url and rollout.sglang.command and not shutil.which(shlex.split(rollout.sglang.command)[0]):
            raise UserError("rollout.sglang.command names a program that is not here.")
    except UserError as error:
        say(f"  warning: {error}", "yellow")


def _show_needs(config: Config, files: ModelFiles, longest: int) -> None:
    device, rollout = pick_device(config.learner), config.rollout
    dtype, gpus = pick_dtype(config.dtype, device), torch.cuda.device_count()
    placement = place(config, gpus) if gpus else None
    size, ranks = sizes(files, config.lora, dtype), config.learner.ranks
    shards = ranks if is_sharded(config.learner, ranks, files, config.lora, dtype, device) else 1
    budget = token_budget(config.learner.pack_tokens, device, size, shards)
    in_flight = config.window * config.group_size
    each = min(
        math.ceil(in_flight / max(1, len(placement.workers) if placement else rollout.workers or 1)),
        rollout.max_sequences,
    )
    each = min(each, rollout.max_groups * config.group_size)
    passes = max(lanes(device) * budget * size.activations, longest * size.recomputed) + 3 * 4 * GPU_LOGITS
    weights = size.weights + adapter_slots(config) * size.adapter

    say(f"\nMemory in {dtype}, roughly, for sequences of {longest} tokens:", "bold")
    parts = {"weights": size.weights // shards, "adapter and Adam": size.optimizer, "activations": passes}
    say(f"  {'The learner:' if ranks == 1 else 'Each rank:  '} {_total(parts)}")
    say(f"  A worker:    {_total({'weights': weights, f'cache for {each} sequences': each * longest * size.cache})}")
    say(f"max_lag = {config.max_lag} allows {in_flight} sequences in flight, over all workers.")
    say("The cache is an upper bound: with less room SGLang runs fewer sequences at once.", "dim")
    hint = " For a GPU's figures, add dtype=bfloat16." * (config.dtype == "auto")
    say(str(placement or f"There is no GPU here.{hint}"))


def _total(parts: dict[str, int]) -> str:
    return (
        f"{sum(parts.values()) / 1e9:.1f} GB ({', '.join(f'{name} {size / 1e9:.1f}' for name, size in parts.items())})"
    )
