"""Validates a config for `asyncrl check`, and shows an RL run's problems as the model will see them.

No weights are loaded, and nothing is written.
"""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from asyncrl.cli.check_agent import try_agent, unusable_rows
from asyncrl.cli.check_fields import UnreadFields
from asyncrl.cli.check_model import show_adapter
from asyncrl.cli.check_output import (
    SHOWN_CHARACTERS,
    quoted,
    show_encodings,
    show_model,
    show_warning,
    verdict,
    verdict_on_rows,
)
from asyncrl.cli.check_resources import show_engine, show_memory
from asyncrl.cli.check_stage import check_stage, guess_stage
from asyncrl.cli.check_teachers import show_teachers
from asyncrl.cli.check_tools import try_tools
from asyncrl.config import Config
from asyncrl.config.loading import load_as, read_tree, stage_of
from asyncrl.config.stages import STAGES, ConstitutionalConfig, StageConfig, WritingConfig
from asyncrl.data.datafile import DataFile
from asyncrl.data.followed import Followed
from asyncrl.data.hints import hint_of
from asyncrl.datagen.command import open_generator
from asyncrl.envs.aux_models.provider import NeedsWeights
from asyncrl.envs.numbered import Numbered
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.envs.sources import Source
from asyncrl.images.chunks import shown
from asyncrl.images.rows import abridged
from asyncrl.learner.service import preflight
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say
from asyncrl.monitoring.trackers import missing_trackers
from asyncrl.runtime.errors import UserError, counted, first_cause, shortened
from asyncrl.session.start import as_the_run_began, find_start
from asyncrl.types import BASE_VERSION, Completion, ModelInput

_SHOWN_ROWS = 3
_SHOWN_ERRORS = 10
_ROWS_CHECKED_FOR_UNREAD_FIELDS = 200
_MAX_ROWS = 10_000
_MAX_GENERATED_PROBLEMS = 100
_READING_SECONDS = 60
_TRIAL_REPLY = "42"
_OTHER_TRIAL_REPLY = "7"
_TRIAL_SECONDS = 60


@dataclass
class _Findings:
    """What the check found in an environment's training problems, or in its held-out ones."""

    prompts: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The tokens of each usable problem's first prompt, by the problem's index."""
    errors: list[str] = field(default_factory=list)
    """Why each of the other problems cannot be used."""
    has_scoring_failed: bool = False


async def check_any(source: str, overrides: Sequence[str]) -> None:
    """Checks a config for the command that it names with `stage`, or else for the one that it seems to be for."""
    tree = read_tree(source, overrides)
    stage = stage_of(tree)
    if not stage:
        stage = guess_stage(tree)
        if stage != "rl":
            say(f"Checking it for `asyncrl {stage}`. For another command, add such as stage=reward-model.", "dim")
    config = load_as(STAGES[stage], source, overrides)
    match config:
        case Config():
            await check(config)
        case StageConfig():
            await check_stage(config)
        case _:
            _check_datagen(config)


async def check(config: Config) -> None:
    """Checks an RL config: its problems, its rewards, its engine and the memory that it needs."""
    config, files, sources = await preflight(config)
    config = as_the_run_began(find_start(config, files), config, files)
    show_model(config.model, files)

    checked: list[tuple[Source, _Findings]] = []
    for name, train in sources.train.items():
        train_findings = await _check_source(train, files)
        checked.append((train, train_findings))
        if held_out := sources.held_out.get(name):
            held_out_findings = await _check_source(held_out, files)
            checked.append((held_out, held_out_findings))
            if not isinstance(held_out.problems, Numbered):
                _warn_of_overlap(train_findings, held_out_findings)

    longest_sequence = sources.context
    for source, findings in checked:
        longest_prompt = max(map(len, findings.prompts.values()), default=1)
        sequence = min(files.context, longest_prompt + source.env.sampling.max_tokens)
        longest_sequence = max(longest_sequence, sequence)
    await show_teachers(config, files)
    show_adapter(config, files)
    show_engine(config, files)
    show_memory(config, files, longest_sequence)
    for warning in missing_trackers(config).values():
        say(f"warning: {warning}", "yellow")

    reservations = []
    if unusable := sum(len(findings.errors) for _, findings in checked):
        reservations.append(f"{counted(unusable, 'problem')} would be skipped")
    if any(findings.has_scoring_failed for _, findings in checked):
        reservations.append("scoring failed here")
    say(f"\n{verdict(reservations)}")


def _check_datagen(config: WritingConfig) -> None:
    """Checks a config for `feedback` or `constitutional`."""
    generator = open_generator(config)
    skipped = generator.job.report_skipped(len(generator.rows))
    say(f"{config.stage}: {len(generator.rows)} rows.", "bold")
    show_encodings(generator.job.data.encodings)
    if isinstance(config, ConstitutionalConfig):
        for principle in config.principles:
            say(f"  Principle: {principle}")
    say(verdict_on_rows(skipped))


async def _check_source(source: Source, files: ModelFiles) -> _Findings:
    """Prints the section on one environment's training or held-out problems. Raises if none is usable."""
    env = source.env
    limit = _MAX_GENERATED_PROBLEMS if isinstance(source.problems, Numbered) else _MAX_ROWS
    extent = f", of which the first {limit} are checked" if source.count > limit else ""
    split = "held-out" if source.held_out else "training"
    problems = counted(source.count, f"{split} problem")
    say(f"\nenv.{env.name} ({env.settings.kind}): {problems}{extent}.", "bold")
    if isinstance(source.problems, DataFile | Followed):
        show_encodings(source.problems.encodings)
    if env.settings.follow and not source.held_out:
        say(f"  Rows that are added to {env.settings.data} are taken up while the run goes on.")
        if not source.count:
            return _Findings()

    if env.agent:
        return await _check_agent(source, files, limit)

    findings = await _read_prompts(source, files, limit)
    if not findings.prompts:
        raise UserError(f"env.{env.name} has no usable {split} problem. {findings.errors[0]}")
    lengths = [len(prompt) for prompt in findings.prompts.values()]
    say(f"  Prompts have {min(lengths)} to {max(lengths)} tokens, and replies up to {env.sampling.max_tokens}.")
    if too_long := [length for length in lengths if length + env.sampling.max_tokens > files.context]:
        show_warning(f"after {len(too_long)} prompts the context cuts replies shorter than that.")

    first_usable = next(iter(findings.prompts))
    findings.has_scoring_failed = not await _try_scoring(source, first_usable, files)
    _show_errors(findings.errors)
    return findings


async def _check_agent(source: Source, files: ModelFiles, limit: int) -> _Findings:
    """An agent writes its own prompts, so its rows are only read, and it is run on one of them."""
    errors = unusable_rows(source, limit)
    findings = _Findings(errors=list(errors.values()))
    first_usable = next((index for index in islice(source.indices, limit) if index not in errors), None)
    if first_usable is None:
        raise UserError(f"env.{source.env.name} has no usable problem. {findings.errors[0]}")
    if not source.held_out:
        prompt = await try_agent(source, first_usable, files)
        findings.has_scoring_failed = prompt is None
        findings.prompts[first_usable] = tuple(prompt or ())
    _show_errors(findings.errors)
    return findings


def _show_errors(errors: Sequence[str]) -> None:
    for error in errors[:_SHOWN_ERRORS]:
        show_warning(error)
    if len(errors) > _SHOWN_ERRORS:
        show_warning(f"and {len(errors) - _SHOWN_ERRORS} more.")


async def _read_prompts(source: Source, files: ModelFiles, limit: int) -> _Findings:
    """Renders the first prompt of up to `limit` problems. Prints the first few rows, and the first prompt."""
    findings = _Findings()
    unread = UnreadFields(source.env)
    deadline = time.monotonic() + _READING_SECONDS
    for count, index in enumerate(islice(source.indices, limit)):
        if time.monotonic() > deadline:
            say(f"  After {_READING_SECONDS} s only the first {count} have been checked. The rest are left.")
            break
        where = source.problems.where(index)
        try:
            tokens = await source.first_prompt(index, files)
            for name, teacher in source.env.teachers.items():
                if not source.held_out:
                    hint_of(source.problems.row(index), name, teacher)
        except Exception as error:
            findings.errors.append(f"{where}: {source.env.explain(error)}")
            continue
        prompt = tuple(map(int, tokens))
        findings.prompts[index] = prompt
        if len(findings.prompts) <= _ROWS_CHECKED_FOR_UNREAD_FIELDS and isinstance(
            source.problems, DataFile | Followed
        ):
            unread.add(source.problems.row(index), shown(prompt, files.tokenizer.decode))
        if len(findings.prompts) <= _SHOWN_ROWS:
            row = json.dumps(source.problems.row(index), ensure_ascii=False)
            say(f"  {where}: {shortened(abridged(row), SHOWN_CHARACTERS)}")
        if len(findings.prompts) == 1:
            text = shortened(shown(prompt, files.tokenizer.decode), SHOWN_CHARACTERS)
            say(quoted(text.rstrip("\n")))
    if unread.names:
        show_warning(
            f"neither the prompt nor the reward reads these fields: {', '.join(sorted(unread.names))}. If the model "
            f"needs one, name it in env.{source.env.name}.asyncrl.prompt_template."
        )
    return findings


def _warn_of_overlap(train: _Findings, held_out: _Findings) -> None:
    trained = set(train.prompts.values())
    if shared := [prompt for prompt in held_out.prompts.values() if prompt in trained]:
        show_warning(f"{len(shared)} of these held-out prompts are also among the training problems.")


async def _try_scoring(source: Source, index: int, files: ModelFiles) -> bool:
    """Tries the tools and a made-up reply on one problem, and prints the outcome. Returns False if either failed."""
    where = source.problems.where(index)
    env = source.env
    try:
        async with env.running(), asyncio.timeout(min(env.settings.timeout, _TRIAL_SECONDS)):
            do_tools_work = source.held_out or await try_tools(source, index)
            score = await _score_trial_reply(source, index, files)
    except Exception as error:
        cause = first_cause(error)
        if isinstance(cause, NeedsWeights):
            say(f"  Scoring was not tried: {cause}")
            return True
        reason = "it took too long." if isinstance(error, TimeoutError) else source.env.explain(error)
        show_warning(f'on {where}, the reply "{_TRIAL_REPLY}" could not be scored: {reason}')
        return False
    say(f'  On {where}, the reply "{_TRIAL_REPLY}" scores {score}.')
    return do_tools_work


async def _score_trial_reply(source: Source, index: int, files: ModelFiles) -> str:
    """Plays a group with fixed replies, and describes its first episode's reward, as in "1 over 2 turns (format 1)"."""

    opens_reasoning = False

    async def policy(episode: int, turn: int, prompt: ModelInput, *_: object) -> Completion:
        nonlocal opens_reasoning
        end_of_reasoning = source.env.renderer.skip_reasoning(prompt)
        opens_reasoning = opens_reasoning or source.env.renderer.opens_reasoning(prompt)
        # The episodes' replies differ, or a judge that compares them would not be asked.
        text = end_of_reasoning + (_TRIAL_REPLY if episode % 2 == 0 else _OTHER_TRIAL_REPLY)
        tokens = [*files.tokenizer.encode(text, add_special_tokens=False), *sorted(files.end_tokens)[:1]]
        return Completion(tokens, [0.0] * len(tokens), [BASE_VERSION] * len(tokens), "stop")

    env = source.env
    builder = env.builder(index, source.row_json(index), source.held_out)
    group, _ = await play_group(builder, policy, env.budget(files.context))
    group = shaped(group, env.settings, env.sampling.max_tokens)
    if opens_reasoning:
        say(
            f"  The prompt opens the model's reasoning. A reply that is still reasoning after "
            f"{env.sampling.max_tokens} tokens has no answer. If that is too few, raise sampling.max_tokens or set "
            "template_args.enable_thinking = false."
        )

    transitions = group.trajectories_G[0].transitions
    last_metrics = transitions[-1].metrics if transitions else {}
    metrics = last_metrics | group.metrics_G[0]
    description = f"{group.get_total_rewards()[0]:g}"
    if len(transitions) > 1:
        description += f" over {len(transitions)} turns"
    if metrics:
        parts = ", ".join(f"{name} {value:g}" for name, value in metrics.items())
        description += f" ({parts})"
    return description
