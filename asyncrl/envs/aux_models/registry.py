"""Creates, starts and stops an environment's auxiliary models: its judge, and the models that may take a seat."""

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

_JUDGE_MAX_TOKENS = 1024

_Starter = Callable[[ModelProvider | None], AbstractAsyncContextManager[None]]


class AuxModels:
    """A set of auxiliary models. Nothing is downloaded or connected before `running`, which the learner never calls."""

    def __init__(self, renderer: Renderer | None, table: str = "") -> None:
        """`renderer` is the policy's, or None outside a run. `table` is the config table with the models' settings."""
        self.players: dict[str, ChatModel] = {}
        self._renderer = renderer
        self._table = table
        self._start_checks: list[Callable[[], None]] = []
        self._starters: list[_Starter] = []
        self._base_models: list[LocalModel] = []  # These share the policy's engine.
        self._separate_models: list[FunctionJudge | ClassifierJudge | Endpoint | LocalModel] = []
        self._on_warning: Callable[[str], None] | None = None

    @classmethod
    def of(cls, code: EnvCode, sampling: Sampling, renderer: Renderer | None) -> Self:
        """Returns an environment's models, and makes its judge available to its code."""
        models = cls(renderer, f"env.{code.name}")
        models._start_checks.append(code.require_secrets)
        for name, settings in code.settings.players.items():
            player = models.chat_model(settings, f"players.{name}", sampling.max_tokens, sampling.temperature)
            models.players[name] = player
        if renderer:
            models.players["base"] = models.base(sampling.max_tokens, sampling.temperature)
        if judge_settings := code.settings.judge:
            function = code.named[judge_settings.function].target if judge_settings.function else None
            prompt = JudgePrompt(judge_settings, code.settings.system_prompt)
            try:
                code.supplies["judge"] = models.judge(prompt, function)
            except UserError as error:
                raise UserError(f"env.{code.name}: {error}") from None
        return models

    @property
    def is_full(self) -> bool:
        """Whether another call to one of the models would have to wait."""
        return any(model.is_full for model in self._separate_models)

    @asynccontextmanager
    async def running(
        self, provider: ModelProvider | None, on_warning: Callable[[str], None] | None = None
    ) -> AsyncIterator[None]:
        """Starts every model. Without a provider, one that needs local weights raises `NeedsWeights` when called.

        `on_warning` is given each warning about an endpoint's failed requests.
        """
        for check in self._start_checks:
            check()
        self._on_warning = on_warning
        for model in self._base_models:
            model.sampler = provider.base if provider else None
        async with AsyncExitStack() as stack:
            for start in self._starters:
                try:
                    await stack.enter_async_context(start(provider))
                except UserError as error:
                    prefix = f"{self._table}: " if self._table else ""
                    raise UserError(f"{prefix}{error}") from None
            yield

    def base(self, max_tokens: int, temperature: float, renderer: Renderer | None = None) -> LocalModel:
        """Adds and returns the run's model without its adapter. By default it has the policy's renderer."""
        renderer = renderer or self._renderer
        if not renderer:
            raise UserError('there is no "base" model outside a run. Name the model.')
        model = LocalModel(max_tokens, temperature, renderer)
        self._base_models.append(model)
        return model

    def chat_model(self, settings: OtherModel, key: str, max_tokens: int, temperature: float) -> ChatModel:
        """Adds and returns the chat model of the table `key`. The two numbers are defaults for its settings."""
        if settings.temperature is not None:
            temperature = settings.temperature
        return self._add_language_model(settings, key, max_tokens, temperature, self._renderer)

    def judge(self, prompt: JudgePrompt, function: Callable[..., Any] | None) -> Judge:
        """Adds and returns the judge that `prompt.settings` describes. `function` is the one that they name, if any."""
        settings = prompt.settings
        if function:
            function_judge = FunctionJudge(function, settings)
            self._separate_models.append(function_judge)
            return function_judge
        if settings.classifier:
            classifier = ClassifierJudge(settings)
            self._starters.append(classifier.running)
            self._separate_models.append(classifier)
            return classifier
        renderer = self._renderer.for_judging() if self._renderer else None
        model = self._add_language_model(settings, "judge", _JUDGE_MAX_TOKENS, settings.temperature or 0.0, renderer)
        if isinstance(model, Endpoint):
            return EndpointJudge(model, prompt)
        return LogprobJudge(model, prompt)

    def _add_language_model(
        self, settings: OtherModel, key: str, max_tokens: int, temperature: float, base_renderer: Renderer | None
    ) -> Endpoint | LocalModel:
        max_tokens = settings.max_tokens or max_tokens
        if settings.url:
            config_key = f"{self._table}.{key}" if self._table else key
            endpoint = Endpoint(settings, config_key, max_tokens, temperature)
            self._starters.append(lambda provider: endpoint.running(self._on_warning))
            self._separate_models.append(endpoint)
            return endpoint
        if settings.model == "base":
            return self.base(max_tokens, temperature, base_renderer)
        model = LocalModel(max_tokens, temperature)
        self._starters.append(partial(_serve_locally, model, settings, is_judge=key == "judge"))
        self._separate_models.append(model)
        return model


@asynccontextmanager
async def _serve_locally(
    model: LocalModel, settings: OtherModel, provider: ModelProvider | None, *, is_judge: bool
) -> AsyncIterator[None]:
    """Gives the model its renderer and, if there is a provider, an engine of its own."""
    files = await asyncio.to_thread(ModelFiles, str(settings.model))
    renderer = Renderer.of(files)
    model.renderer = renderer.for_judging() if is_judge else renderer
    if provider:
        async with provider.serve(files, settings) as model.sampler:
            yield
    else:
        model.sampler = None
        yield
