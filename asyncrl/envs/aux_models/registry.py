"""All who take part in an environment beside the policy: its judge, and the models that may hold a seat."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self

from asyncrl.config.env import OtherModel, Sampling
from asyncrl.envs.aux_models.endpoint import Endpoint
from asyncrl.envs.aux_models.local import LocalModel
from asyncrl.envs.aux_models.provider import ChatModel, ModelProvider
from asyncrl.envs.env_code import EnvCode
from asyncrl.envs.judges.classifier import ClassifierJudge
from asyncrl.envs.judges.function import FunctionJudge
from asyncrl.envs.judges.judge import Judge
from asyncrl.envs.judges.prompted import EndpointJudge, LogprobJudge
from asyncrl.envs.judges.prompts import JudgePrompt
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError

_JUDGES_TOKENS = 1024


class AuxModels:
    """Made without a download or a connection, since the learner has one too. `running` brings it to life."""

    def __init__(self, renderer: Renderer | None, table: str = "") -> None:
        """`renderer` is the policy's, and None where there is no run. `table` is where the settings stand."""
        self._renderer, self._table = renderer, table
        self._parts: list[Callable[[ModelProvider | None], AbstractAsyncContextManager[None]]] = []
        self._base: list[LocalModel] = []
        self._own: list[FunctionJudge | ClassifierJudge | Endpoint | LocalModel] = []  # all but the base model
        self._checks: list[Callable[[], None]] = []
        self.players: dict[str, ChatModel] = {}

    @classmethod
    def of(cls, code: EnvCode, sampling: Sampling, renderer: Renderer | None) -> Self:
        """An environment's, which is handed its judge."""
        cast = cls(renderer, f"env.{code.name}")
        cast._checks.append(code.require_secrets)
        for name, settings in code.settings.players.items():
            cast.players[name] = cast.speaker(settings, f"players.{name}", sampling.max_tokens, sampling.temperature)
        if renderer:
            cast.players["base"] = cast.base(sampling.max_tokens, sampling.temperature)
        if judge := code.settings.judge:
            function = code.named[judge.function].target if judge.function else None
            try:
                code.supplies["judge"] = cast.judge(JudgePrompt(judge, code.settings.system_prompt), function)
            except UserError as error:
                raise UserError(f"env.{code.name}: {error}") from None
        return cast

    @property
    def is_full(self) -> bool:
        return any(each.is_full for each in self._own)

    def base(self, max_tokens: int, temperature: float, renderer: Renderer | None = None) -> LocalModel:
        if not (renderer := renderer or self._renderer):
            raise UserError('there is no "base" model outside a run. Name the model.')
        self._base.append(model := LocalModel(max_tokens, temperature, renderer))
        return model

    @asynccontextmanager
    async def running(self, host: ModelProvider | None) -> AsyncIterator[None]:
        for check in self._checks:
            check()
        async with AsyncExitStack() as stack:
            for model in self._base:
                model.sampler = host.base if host else None
            for part in self._parts:
                try:
                    await stack.enter_async_context(part(host))
                except UserError as error:
                    raise UserError(f"{self._table}: {error}".removeprefix(": ")) from None
            yield

    def speaker(self, settings: OtherModel, key: str, max_tokens: int, temperature: float) -> ChatModel:
        """The two numbers hold unless it has its own."""
        temperature = temperature if settings.temperature is None else settings.temperature
        return self._model(settings, key, max_tokens, temperature, self._renderer)

    def judge(self, brief: JudgePrompt, function: Callable[..., Any] | None) -> Judge:
        settings = brief.settings
        if function:
            self._own.append(judge := FunctionJudge(function, settings))
            return judge
        if settings.classifier:
            self._parts.append((classifier := ClassifierJudge(settings)).running)
            self._own.append(classifier)
            return classifier
        renderer = self._renderer and self._renderer.for_judging()
        model = self._model(settings, "judge", _JUDGES_TOKENS, settings.temperature or 0.0, renderer)
        return EndpointJudge(model, brief) if isinstance(model, Endpoint) else LogprobJudge(model, brief)

    def _model(
        self, settings: OtherModel, key: str, max_tokens: int, temperature: float, base: Renderer | None
    ) -> Endpoint | LocalModel:
        max_tokens = settings.max_tokens or max_tokens
        if settings.url:
            endpoint = Endpoint(settings, f"{self._table}.{key}".lstrip("."), max_tokens, temperature)
            self._parts.append(lambda host: endpoint.running())
            self._own.append(endpoint)
            return endpoint
        if settings.model == "base":
            return self.base(max_tokens, temperature, base)
        self._own.append(model := LocalModel(max_tokens, temperature))
        self._parts.append(partial(_served, model, settings, key == "judge"))
        return model


@asynccontextmanager
async def _served(
    model: LocalModel, settings: OtherModel, judges: bool, host: ModelProvider | None
) -> AsyncIterator[None]:
    files = await asyncio.to_thread(ModelFiles, str(settings.model))
    renderer = Renderer.of(files)
    model.renderer = renderer.for_judging() if judges else renderer
    async with AsyncExitStack() as stack:
        model.sampler = await stack.enter_async_context(host.serve(files, settings)) if host else None
        yield
