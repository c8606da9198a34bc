"""Runs the auxiliary models that environments ask for, such as judges and opponents."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from asyncrl.config.env import OtherModel
from asyncrl.config.services import Rollout
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.types import Sampler


async def _refuse_base_model(*_: object) -> NoReturn:
    raise UserError("there is no base model here. Name the model.")


@dataclass(frozen=True)
class EngineProvider:
    """The `ModelProvider` of a process that can load weights.

    `base` samples from the run's model without its adapter. A command that has no such model leaves it out.
    """

    base: Sampler = field(default_factory=lambda: _refuse_base_model)

    @asynccontextmanager
    async def serve(self, files: ModelFiles, settings: OtherModel) -> AsyncIterator[Sampler]:
        """Runs a model on an embedded engine of its own, and yields its sampler."""
        from asyncrl.engines.policy import open_policy  # It imports torch, which `asyncrl grade` seldom needs.

        rollout = Rollout(engine="torch", device=settings.device, max_sequences=settings.concurrency)
        async with open_policy(files, rollout=rollout, log_level=logging.DEBUG) as policy:
            yield policy.sample
