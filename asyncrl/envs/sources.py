"""The problems of a run, opened and tried before any weights are loaded."""

import asyncio
import json
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from asyncrl.config import Config
from asyncrl.data.datafile import DataFile
from asyncrl.data.followed import Followed
from asyncrl.envs.environment import Environment, Problems, load_environments
from asyncrl.envs.opening import opening
from asyncrl.images.rows import loaded
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError, UserError

log = logging.getLogger(__name__)

_TRIED = 100


@dataclass(frozen=True)
class Source:
    """An environment's training problems, or its held-out ones."""

    env: Environment
    problems: Problems
    held_out: bool
    limit: int | None = None

    @property
    def indices(self) -> Collection[int]:
        indices = self.problems.indices
        return indices if self.limit is None else range(min(self.limit, len(indices)))

    @property
    def count(self) -> int:
        return len(self.indices)

    def row_json(self, index: int) -> str:
        """With the images that it names."""
        row = self.problems.row(index)
        if isinstance(self.problems, DataFile | Followed):
            folder, sees = self.problems.file_of(index).parent, self.env.renderer.images.sees
            row = loaded(row, folder, self.env.settings.image_fields, sees)
        return json.dumps(row)

    def where(self, index: int) -> str:
        known = index in self.problems.indices  # the file may have been cut since the problem was drawn
        return f"env.{self.env.name}, {self.problems.where(index) if known else f'problem {index}'}"

    async def first_prompt(self, index: int, files: ModelFiles) -> list[int]:
        """What the model would be asked. Raises whatever would make the problem fail before that."""
        builder = self.env.builder(index, self.row_json(index), self.held_out)
        async with asyncio.timeout(self.env.settings.timeout):
            tokens = files.images.measure(await opening(builder, self.env.budget(files.context))).to_ints()
        if fault := files.prompt_fault(tokens, files.context):
            raise ProblemError(fault)
        return tokens


@dataclass
class Sources:
    train: dict[str, Source]
    held_out: dict[str, Source]
    context: int = 0
    """What the longest prompt that was tried needs, with its reply."""


async def open_sources(config: Config, files: ModelFiles) -> Sources:
    sources = Sources({}, {})
    for name, env in (await load_environments(config, files)).items():
        _require_apart(env)
        for held_out, opened, limit in ((False, sources.train, None), (True, sources.held_out, config.eval.limit)):
            if (problems := env.open_problems(held_out)) and limit != 0:
                opened[name] = Source(env, problems, held_out, limit)
                needed = await longest_prompt(opened[name], files) + env.sampling.max_tokens
                sources.context = max(sources.context, min(needed, files.context))
        _warn_of_fields_taken_for_options(sources.train.get(name))
        if name in sources.held_out and not sources.held_out[name].count:
            del sources.held_out[name]
    return sources


def _require_apart(env: Environment) -> None:
    if env.settings.data and env.settings.eval_data:
        data, held_out = Path(env.settings.data).resolve(), Path(env.settings.eval_data).resolve()
        if data == held_out or (data == held_out.parent and held_out.is_file()) or data.parent == held_out:
            raise UserError(f"env.{env.name}.eval_data and data overlap. Name problems that are not trained on.")


def _warn_of_fields_taken_for_options(source: Source | None) -> None:
    """As in reward(completion, answer=None), which would score every reply against None."""
    if source is None or source.env.code.kind.is_builtin or not isinstance(source.problems, DataFile | Followed):
        return
    for index in islice(source.indices, 1):
        with suppress(ProblemError):
            for name in sorted(source.env.code.defaulted & source.problems.row(index).keys()):
                log.warning(
                    f'env.{source.env.name}: the parameter "{name}" is an option, and keeps its default. '
                    f'For the row\'s field, take problem and read problem["{name}"].'
                )


async def longest_prompt(source: Source, files: ModelFiles) -> int:
    """Of a sample, in which one must be usable. A user's class may need what only the workers have, so is not run."""
    lengths, faults = [], []
    for index in islice(source.indices, 0, None, max(1, source.count // _TRIED)):
        try:
            source.row_json(index)
            lengths.append(len(await source.first_prompt(index, files)) if source.env.opens_without_user_code else 1)
        except Exception as error:
            faults.append(f"{source.where(index)}: {source.env.explain(error)}")
    if faults and not lengths:
        raise UserError(faults[0] + f"\nNone of the {len(faults)} problems tried is usable." * (len(faults) > 1))
    return max(lengths, default=1)
