"""One lease, or one probe, played on the engine."""

import asyncio
import hashlib
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from asyncrl.config import Config
from asyncrl.engines import Engine
from asyncrl.envs.environment import Environment
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.images.chunks import restored
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import Failure, Lease, Probe, ProbeResult
from asyncrl.rollout.monitor import Observer
from asyncrl.rollout.serialization import record
from asyncrl.rollout.watchdog import playing
from asyncrl.rollout.weights import VersionGone
from asyncrl.runtime.errors import ProblemError, first_cause
from asyncrl.types import Completion, ModelInput, SamplingParams, StopCondition, Trajectory, TrajectoryGroup, Transition

_PROBE_REPLIES, _PROBE_TOKENS = 4, 8
_CLEANUP_SECONDS = 2

_abandoned: set[asyncio.Task[Group | Failure]] = set()


class Weights(Protocol):
    def using(self, version: int, pinned: bool) -> AbstractAsyncContextManager[int | None]:
        """Gives what to ask the engine for."""


@dataclass(frozen=True)
class GroupRunner:
    config: Config
    files: ModelFiles
    environments: dict[str, Environment]
    engine: Engine
    replica: Weights
    observer: Observer

    async def play(self, lease: Lease) -> Group | Failure:
        if (env := self.environments.get(lease.env)) is None:
            return Failure(reason="the worker does not have this environment.", retry=True)
        async with env.turns:
            outcome = await self._within_time(env, lease)
        self.observer.meters.add("grading_errors_total", isinstance(outcome, Failure), env.name)
        self.observer.health.progressed()
        return outcome

    async def _within_time(self, env: Environment, lease: Lease) -> Group | Failure:
        """In a task of its own, so that code which swallows its cancellation cannot hold the lease."""
        task = asyncio.create_task(self._attempt(env, lease))
        try:
            if (await asyncio.wait([task], timeout=env.settings.timeout))[0]:
                return task.result()
        finally:
            if task.cancel():
                _abandoned.add(task)
                task.add_done_callback(_abandoned.discard)
                await asyncio.wait([task], timeout=_CLEANUP_SECONDS)
        reason = f"not done after {env.settings.timeout:g} s. If no reward hangs, raise env.{env.name}.timeout."
        if env.settings.judge or env.settings.players:
            reason += f" Waiting for another model counts too: to shorten its queue, lower env.{env.name}.concurrency."
        return Failure(reason=reason, retry=True)

    async def _attempt(self, env: Environment, lease: Lease) -> Group | Failure:
        try:
            async with self.replica.using(lease.version, lease.pinned) as version:
                return await self._play(env, lease, version)
        except Exception as error:
            return Failure(reason=env.explain(error), retry=not isinstance(first_cause(error), ProblemError))

    async def probe(self, probe: Probe) -> ProbeResult:
        prompt = ModelInput.from_ints(restored(probe.prompt.tolist(), [each.chunk for each in probe.images]))
        params = SamplingParams(_PROBE_TOKENS, probe.temperature)
        try:
            async with self.replica.using(probe.version, pinned=True) as version:
                replies = await asyncio.gather(
                    *(self.engine.sample(prompt, params, version) for _ in range(_PROBE_REPLIES))
                )
        except VersionGone:
            return ProbeResult(version=probe.version, group=None)
        trajectories = [Trajectory([Transition(prompt, reply, 0.0, True)], ModelInput()) for reply in replies]
        played = TrajectoryGroup(trajectories, [0.0] * len(replies), [{} for _ in replies])
        group = record(played, [""] * len(replies), [], probe.temperature, self.files.reply_text)
        return ProbeResult(version=probe.version, group=group)

    async def _play(self, env: Environment, lease: Lease, version: int | None) -> Group:
        temperature = self.config.eval.temperature if lease.pinned else env.sampling.temperature
        max_tokens = env.sampling.max_tokens
        problem = f"{lease.env}/{'held out' if lease.pinned else lease.epoch}/{lease.index}"
        replied = [time.monotonic()]

        async def policy(
            episode: int, turn: int, observation: ModelInput, stop: StopCondition, most: int | None = None
        ) -> Completion:
            # Each reply has its own random numbers, whichever worker samples it and beside whatever else.
            name = f"{self.config.seed}/{problem}/{lease.attempt}/{episode}/{turn}"
            seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
            params = SamplingParams(min(most or max_tokens, max_tokens), temperature, [*stop, *env.sampling.stop], seed)
            with playing(None):
                reply = await self.observer.sample(self.engine, observation, params, version)
            replied[0] = time.monotonic()
            return reply

        with playing(env.name):
            builder = env.builder(lease.index, lease.row, lease.pinned, f"{lease.epoch}/{lease.attempt}")
            played, roles_G = await play_group(builder, policy, env.budget(self.engine.context))
        self.observer.meters.observe("grading_seconds", time.monotonic() - replied[0], env.name)
        played, tags = shaped(played, env.settings, max_tokens), builder.logging_tags()
        excludes_cut = env.settings.truncation == "exclude"
        return record(played, roles_G, tags, temperature, self.files.reply_text, excludes_cut, env.code.redact)
