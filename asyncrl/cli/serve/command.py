"""Runs `asyncrl serve`: loads a run's model and adapter, and answers requests until it is stopped."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncrl.cli.prompting import Prompting, as_in_training, read_policy_config, require_known_env
from asyncrl.cli.serve.backend import ServedModel
from asyncrl.cli.serve.weights import ServedWeights, file_identity
from asyncrl.config import Config, override_rollout
from asyncrl.config.env import Sampling
from asyncrl.config.services import Rollout
from asyncrl.engines.policy import open_policy
from asyncrl.gateway.server import LOOPBACK_NAMES, Gateway
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.monitoring.terminal import say
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.session.choosing import base_model_of, is_peft_folder
from asyncrl.session.start import load_matching_adapter
from asyncrl.store.folder import RunFolder

KEY_VARIABLE = "ASYNCRL_API_KEY"
_LONGEST_REQUEST_SECONDS = 3600


@dataclass(frozen=True)
class ServeRequest:
    """The command's arguments."""

    run: Path
    overrides: Sequence[str] = ()
    adapter: str | None = None
    env: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    runs_tools: bool = False


async def serve_run(request: ServeRequest, stop: asyncio.Event) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if key is None and request.host not in LOOPBACK_NAMES:
        raise UserError(f"To listen on {request.host}, set {KEY_VARIABLE} to a key that clients must send.")
    if is_peft_folder(request.run):
        await _serve_peft_folder(request, key, stop)
        return
    folder = RunFolder.existing(request.run)
    config = read_policy_config(folder)
    require_known_env(config, request.env)
    trained_with = config.rollout if isinstance(config, Config) else Rollout()
    # The run's own workers may be using its GPUs and its SGLang server, so only an override can name those.
    rollout = override_rollout(trained_with.model_copy(update={"gpus": [], "url": None}), request.overrides)
    files = ModelFiles.from_config(config, rollout.model_path)

    name = request.adapter or ("best" if folder.best.exists() else "latest")
    identity = file_identity(folder)
    stored = None if name == "base" else load_matching_adapter("latest" if name == "live" else name, files, folder)
    gateway = Gateway(folder.path.resolve().name)
    async with (
        gateway.listening(request.host, request.port),
        as_in_training(folder, config, files, request.env) as prompting,
    ):
        if request.runs_tools and not prompting.tools:
            raise UserError("--run-tools needs an environment that was trained with tools. Name one with --env.")
        async with open_policy(
            files,
            stored.adapter if stored else None,
            rollout=rollout,
            lora=stored.lora(files) if stored else None,
            dtype=config.dtype,
            longest_timeout=_LONGEST_REQUEST_SECONDS,
        ) as policy:
            weights = ServedWeights(policy)
            following = [weights.follow(folder, files, identity)] if name == "live" else []
            with gateway.admitting(key, ServedModel(weights, prompting, request.runs_tools)):
                say(f"Serving {_described(name, stored)} at {gateway.address}/v1", "bold")
                await first_of(stop.wait(), *following)


async def _serve_peft_folder(request: ServeRequest, key: str | None, stop: asyncio.Event) -> None:
    """Serves an adapter without a run. It has the model's own chat template, and no system prompt or tools."""
    if request.adapter or request.env or request.runs_tools:
        raise UserError(f"{request.run} is a PEFT folder. Remove --adapter, --env and --run-tools, or name a run.")
    rollout = override_rollout(Rollout(), request.overrides)
    files = ModelFiles(*base_model_of(str(request.run)))
    stored = load_matching_adapter(str(request.run), files)
    prompting = Prompting(Renderer.of(files, {}, None), Sampling(), [])
    gateway = Gateway(request.run.resolve().name)
    async with (
        gateway.listening(request.host, request.port),
        open_policy(
            files, stored.adapter, rollout=rollout, lora=stored.lora(files), longest_timeout=_LONGEST_REQUEST_SECONDS
        ) as policy,
    ):
        with gateway.admitting(key, ServedModel(ServedWeights(policy), prompting, runs_tools=False)):
            say(f"Serving {_described(str(request.run), stored)} at {gateway.address}/v1", "bold")
            await stop.wait()


def _described(name: str, stored: StoredAdapter | None) -> str:
    if stored is None:
        return "the base model"
    return f'the adapter "{name}"' + ("" if stored.step is None else f", of step {stored.step},")
