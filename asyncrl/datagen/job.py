"""What both commands work with: the rows, the policy, other models, and a journal from which they resume."""

import asyncio
import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from asyncrl.config.schema import Lora
from asyncrl.config.stages import WritingConfig
from asyncrl.data import chats
from asyncrl.engines.hosting import EngineProvider
from asyncrl.engines.standalone import EngineConfig, running_engine
from asyncrl.envs.aux_models.local import LocalModel
from asyncrl.envs.aux_models.provider import NoAnswer
from asyncrl.envs.aux_models.registry import AuxModels
from asyncrl.images.messages import holds_image_part
from asyncrl.models.base import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError, describe
from asyncrl.runtime.files import write_atomically
from asyncrl.session.start import find_start, without_reward_head
from asyncrl.stages.reading import Skips, open_data
from asyncrl.store.folder import RunFolder
from asyncrl.store.result_cache import ResultCache, key_of
from asyncrl.types import BASE_VERSION, Message, Row

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE, _FAILURES_IN_A_ROW, _PROGRESS_SECONDS = 32, 32, 30
_OPERATIONAL = {"concurrency", "requests_per_minute", "timeout", "attempts", "device", "secret"}


class DatagenJob:
    def __init__(self, config: WritingConfig) -> None:
        self._config, self.folder, self._skips = config, Path(config.run_dir), Skips()
        if RunFolder(self.folder).ledger.exists():
            raise UserError(f"{self.folder} is a training run's folder. Set a new run_dir, and name that as adapter.")
        self._files = files = ModelFiles.of(config)
        self._start, self._file, sampling = find_start(config, files), open_data(config.data, "data"), config.sampling
        renderer = Renderer.of(files, config.template_args, config.system_prompt, sampling.stop)
        self.policy, self.cast = LocalModel(sampling.max_tokens, sampling.temperature, renderer), AuxModels(renderer)
        sampled_by = config.model_dump(include={"model", "seed", "template_args", "system_prompt", "sampling"})
        self.policy_key = key_of(sampled_by, self._start and self._start.adapter.checksum)
        self._journal: ResultCache | None = None

    def rows(self, read: Callable[[Row], T]) -> list[tuple[str, str, T]]:
        """Each usable row's place, a key of its own, and what `read` makes of it."""
        found, seen = [], Counter[str]()
        for index in self._file.indices[: self._config.limit]:
            try:
                row = chats.tidied(self._file.row(index), self._config.prompt_field)
                if row.get("image") or row.get("images") or holds_image_part(row):
                    raise ProblemError("it has an image, and this command writes only text.")
                content = read(row)
                seen[key := key_of(row)] += 1
                found.append((self._file.where(index), key_of(key, seen[key]), content))
            except ProblemError as error:
                self._skips.add(self._file.where(index), error)
        if not found:
            self.report(0)
        return found

    def seed(self, *subject: Any) -> int:
        return int(key_of(self._config.seed, *subject)[:14], 16)

    def report(self, usable: int) -> int:
        return self._skips.report("data", usable)

    @asynccontextmanager
    async def running(self, needs_policy: bool) -> AsyncIterator[None]:
        config, start, host = self._config, self._start, EngineProvider()
        async with AsyncExitStack() as stack:
            stack.enter_context(RunFolder(self.folder).claim())
            self._journal = ResultCache(self.folder / "journal.jsonl")
            if needs_policy:
                dtype = pick_dtype(config.dtype, pick_device(config.rollout))
                settings = EngineConfig(config.model, dtype, start.lora() if start else Lora(), config.rollout)
                engine = await stack.enter_async_context(running_engine(settings, self._files))
                if start:
                    await engine.load(1, without_reward_head(start).adapter)
                self.policy.sampler, host = engine.sample, EngineProvider(partial(engine.sample, version=BASE_VERSION))
            await stack.enter_async_context(self.cast.running(host))
            yield

    async def once(self, key: str, work: Callable[[], Awaitable[Any]]) -> Any:
        assert self._journal
        if key not in self._journal.results:
            self._journal.add(key, await work())
        return self._journal.results[key]

    async def each(self, rows: list[tuple[str, str, T]], do: Callable[[str, T], Awaitable[Row]]) -> list[Row]:
        """A row that fails is left out, and is tried again when the command is."""
        done, failures, said = dict[int, Row](), 0, time.monotonic()

        async def work_on(waiting: Iterator[tuple[int, tuple[str, str, T]]]) -> None:
            nonlocal failures, said
            for number, (where, key, content) in waiting:
                try:
                    done[number], failures = await do(key, content), 0
                except ProblemError as error:
                    self._skips.add(where, error)
                except Exception as error:
                    if isinstance(error, UserError | OSError) and not isinstance(error, NoAnswer):
                        raise
                    self._skips.add(where, describe(error))
                    if (failures := failures + 1) >= _FAILURES_IN_A_ROW:
                        raise UserError(f"Stopped, because all fail. The last was {where}: {describe(error)}") from None
                if time.monotonic() - said > _PROGRESS_SECONDS:
                    log.info("%d of %d rows are done.", len(done), len(rows))
                    said = time.monotonic()

        async with asyncio.TaskGroup() as tasks:
            waiting = enumerate(rows)
            for _ in range(_AT_ONCE):
                tasks.create_task(work_on(waiting))
        self.report(len(done))
        return [done[number] for number in sorted(done)]

    def write(self, name: str, rows: Iterable[Row], what: str) -> None:
        """A file that has been edited since it was written is set aside first."""
        assert self._journal
        if (path := self.folder / name).exists() and _written(path.read_bytes()) not in self._journal.results:
            log.warning(
                "%s had been edited, and is now %s.", path, path.rename(RunFolder(self.folder).place_aside(name))
            )
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        if data := "".join(lines).encode(errors="replace"):
            self._journal.add(_written(data), name)
            write_atomically(path, data)
            say(f"Wrote {len(lines)} {what} to {path}.")
        else:
            path.unlink(missing_ok=True)

    def as_written(self, prompt: list[Message]) -> str | list[Message]:
        """With the system prompt that it was sampled under."""
        if self._config.system_prompt is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self._config.system_prompt}, *prompt]
        return str(prompt[0]["content"]) if [each["role"] for each in prompt] == ["user"] else prompt


def _written(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def identity(settings: BaseModel | None) -> Any:
    """Of another model's settings, those that decide what it says."""
    return settings and settings.model_dump(exclude=_OPERATIONAL)
