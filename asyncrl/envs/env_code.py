"""An environment's code with its options: the function or class that its kind names, and its module's hooks."""

import asyncio
import inspect
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asyncrl.config.env import EnvConfig
from asyncrl.config.validation import declared_options, parameters
from asyncrl.data.rows import MissingField
from asyncrl.envs.chat import ChatEnv
from asyncrl.envs.games.game import Game
from asyncrl.envs.kinds import load_kind, load_tool
from asyncrl.envs.tokens import Env, EnvGroupBuilder, RLDatasetBuilder
from asyncrl.envs.tools.tool import Tool, own_parameters
from asyncrl.envs.tools.toolbox import Toolbox
from asyncrl.runtime.errors import UserError, describe, first_cause

TEARDOWN_SECONDS = 30


class EnvCode:
    def __init__(self, name: str, settings: EnvConfig, code_dir: Path) -> None:
        self.name, self.settings, self.code_dir = name, settings, code_dir
        try:
            self.kind = load_kind(settings.kind, code_dir)
            self.named = {each: load_kind(each, code_dir) for each in settings.named_code}
            self.tools = [self.named[each].target if ":" in each else load_tool(each) for each in settings.tools]
            self.target = self.kind.target
            own_tools = getattr(self.target, "tools", ()) if self.is_a(ChatEnv) else ()
            tools = [*self.tools, *(own_tools if isinstance(own_tools, list | tuple) else ())]
            Toolbox([Tool(each, {}) for each in tools])
        except UserError as error:
            raise UserError(f"env.{name}: {error}") from None
        self.supplies: dict[str, Any] = {"resource": None}
        names = ("setup", "teardown", *["prompt", "problem"] * self.kind.is_builtin)
        self.hooks = {name: hook for name in names if inspect.isfunction(hook := getattr(self.kind.module, name, None))}
        more = [*map(own_parameters, tools), *map(parameters, self.hooks.values())]
        supplied = *self._supplied(), "judge", *["number"] * ("problem" in self.hooks)
        self.options = declared_options(self.target, settings, f"env.{name}.", supplied, *more)
        self.defaulted = parameters(self.target).keys() - {*supplied, *self.options}
        self._wanted = {function: parameters(function).keys() for function in (self.target, *self.hooks.values())}
        self._refuse_what_does_not_fit()

    @property
    def fingerprint(self) -> str:
        return "/".join(kind.source_hash for kind in (self.kind, *self.named.values()))

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.target, type(self.target).__call__)))

    @property
    def is_function(self) -> bool:
        return not inspect.isclass(self.target)

    def is_a(self, base: type) -> bool:
        return inspect.isclass(self.target) and issubclass(self.target, base)

    def wants(self, name: str) -> bool:
        return name in self._wanted[self.target]

    def own(self, name: str, default: Any) -> Any:
        """A constant of a built-in's module."""
        return getattr(self.kind.module, name, default) if self.kind.is_builtin else default

    def call(self, function: Callable[..., Any], **offered: Any) -> Any:
        """The target or a hook, with what it names of the options, the supplies and what is offered."""
        arguments = self.options | self.supplies | offered
        return function(**{name: arguments[name] for name in arguments.keys() & self._wanted[function]})

    def require_secrets(self) -> None:
        if missing := [name for name in self.settings.all_secrets if not os.environ.get(name)]:
            raise UserError(f"env.{self.name} needs the environment variable {missing[0]}. Set it where it is played.")

    @asynccontextmanager
    async def set_up(self) -> AsyncIterator[None]:
        self.require_secrets()
        self.supplies["resource"] = await self._run_hook("setup", self.settings.timeout)
        try:
            yield
        finally:
            await self._run_hook("teardown", TEARDOWN_SECONDS)

    def overdue(self, hook: str, seconds: float) -> UserError:
        advice = f" If it needs longer, raise env.{self.name}.timeout." * (hook == "setup")
        return UserError(f"env.{self.name}: {hook}() was not done after {seconds:g} s.{advice}")

    def explain(self, error: BaseException) -> str:
        """A failure, for the user."""
        error = first_cause(error)
        advice = f" Set env.{self.name}.{error.setting}." if isinstance(error, MissingField) else ""
        return self.redact(describe(error) + advice)

    def redact(self, text: str) -> str:
        """Also where it is escaped, or only a line of it is shown."""
        for name in self.settings.all_secrets:
            secret = os.environ.get(name, "").strip()
            lines = [line for line in secret.splitlines() if len(line) >= 8]
            for form in filter(None, (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, ""), *lines)):
                text = text.replace(form, f"[{name}]")
        return text

    async def _run_hook(self, name: str, seconds: float) -> Any:
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                result = self.call(self.hooks[name]) if name in self.hooks else None
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise self.overdue(name, seconds) from None
            lead = "" if isinstance(error, UserError) else f"{name}() failed:\n"
            raise UserError(f"env.{self.name}: {lead}{self.explain(error)}") from None

    def _refuse_what_does_not_fit(self) -> None:
        settings, table, kind = self.settings, f"env.{self.name}", f'"{self.settings.kind}"'
        if self.wants("resource") and "setup" not in self.hooks:
            raise UserError(f"{table}.kind {kind} takes a resource. Add a setup() that returns it.")
        if self.wants("judge") and not settings.judge:
            raise UserError(f"{table}.kind {kind} needs a judge. Set {table}.judge.function, classifier, model or url.")
        if settings.judge and not self.wants("judge"):
            raise UserError(f'{table}.judge is not used, since {kind} has no parameter "judge". Remove it.')
        if settings.judge and self.is_function and not self.is_async:
            raise UserError(f'{table}.kind {kind} has to await its judge. Write it with "async def".')
        if settings.tools and not (self.is_function or self.is_a(ChatEnv)):
            raise UserError(f"{table}.tools is for a reward function or a ChatEnv, and {kind} is neither.")
        if self.is_a(Game) and hasattr(self.target, "tools"):
            raise UserError(f"{table}.kind {kind} has tools, which a Game's players cannot call. Remove them.")
        if self.is_a(Game) and settings.truncation == "zero":
            raise UserError(f'{table}.truncation = "zero" would let a player escape a loss by rambling. Remove it.')
        for key in ("opponents", "eval_opponents", "seats", "players"):
            if getattr(settings, key) != EnvConfig.model_fields[key].default and not self.is_a(Game):
                raise UserError(f"{table}.{key} is for a Game, and {kind} is none.")

    def _supplied(self) -> tuple[str, ...]:
        """The parameters that are no options. Raises if the target is not one of the things that a kind can be."""
        target, kind = self.target, f'env.{self.name}.kind "{self.settings.kind}"'
        if self.is_function:
            if not parameters(target).keys() & {"completion", "reasoning", "truncated"}:
                taken = ", ".join(parameters(target))
                raise UserError(f"{kind} takes ({taken}). Name its parameters as in reward(completion, problem).")
            return "completion", "problem", "reasoning", "truncated", "resource"
        if not any(map(self.is_a, (ChatEnv, Game, Env, EnvGroupBuilder, RLDatasetBuilder))):
            if any(base.__module__.startswith("tinker_cookbook.") for base in target.__mro__):
                raise UserError(f'{kind} is the Tinker Cookbook\'s. Set kind = "cookbook", and name it as builder.')
            raise UserError(f"{kind} must be a function, or a ChatEnv, Game, Env, EnvGroupBuilder or RLDatasetBuilder.")
        if missing := sorted(target.__abstractmethods__):
            raise UserError(f"{kind} does not define {missing[0]}(). Add it.")
        for method in ("start", "respond", "play", "initial_observation", "step", "make_envs", "compute_group_rewards"):
            is_ours = any(self.is_a(base) and hasattr(base, method) for base in (ChatEnv, Game, Env, EnvGroupBuilder))
            if is_ours and not inspect.iscoroutinefunction(getattr(target, method)):
                raise UserError(f'{kind}: write {method}() with "async def".')
        if self.is_a(RLDatasetBuilder):
            if "resource" in parameters(target):
                raise UserError(f"{kind} is also built by the learner, so it cannot take a resource. Use a global.")
            return "renderer", "group_size", "seed", "resource", *["config"] * self.kind.is_builtin
        return "renderer", "group_size", "seed", "problem", "resource", *["base"] * self.kind.is_builtin
