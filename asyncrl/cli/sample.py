"""Samples replies from a run's newest adapter for `asyncrl sample`, prompted as in training."""

import logging
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.env import Sampling
from asyncrl.config.services import Rollout
from asyncrl.config.stages import RewardModelConfig, StageConfig
from asyncrl.data.rows import as_prompt
from asyncrl.engines.policy import open_policy
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.tasks import gather
from asyncrl.session.choosing import of_run
from asyncrl.store.folder import RunFolder
from asyncrl.types import SamplingParams


async def sample(
    run: Path,
    prompt: str,
    images: list[Path],
    *,
    env: str | None,
    count: int,
    temperature: float,
    max_tokens: int | None,
    base: bool,
) -> list[str]:
    """Returns `count` replies to one user message. It always uses the embedded engine, which starts at once."""
    folder = RunFolder.existing(run)
    config = folder.read_config()
    if isinstance(config, RewardModelConfig):
        raise UserError(
            f"{run} is a reward model. Score replies with: asyncrl grade judged FILE judge.classifier={run}"
        )
    sampling, system_prompt = _prompt_settings(config, env)
    files = ModelFiles.from_config(config)
    stored = None if base else of_run(folder, "latest").fitted_to(files)
    adapter = stored.adapter if stored else None
    lora = stored.lora(files) if stored else config.lora

    renderer = Renderer.of(files, config.template_args, system_prompt, sampling.stop)
    messages = as_prompt([{"role": "user", "content": prompt, "images": images}])
    model_input = renderer.build_generation_prompt(messages)
    params = SamplingParams(max_tokens or sampling.max_tokens, temperature, renderer.get_stop_sequences())

    trained_with = config.rollout if isinstance(config, Config) else Rollout()
    rollout = Rollout(engine="torch", max_sequences=trained_with.max_sequences)
    async with open_policy(
        files, adapter, rollout=rollout, lora=lora, dtype=config.dtype, log_level=logging.DEBUG
    ) as policy:
        completions = await gather(policy.sample(model_input, params) for _ in range(count))
    return [files.reply_text(completion.tokens) for completion in completions]


def _prompt_settings(config: Config | StageConfig, env: str | None) -> tuple[Sampling, str | None]:
    """Returns the sampling settings and the system prompt of an environment, by default the first, or of a stage."""
    known = config.env if isinstance(config, Config) else {}
    if env is not None and env not in known:
        hint = suggestion(env, known) if known else ""
        raise UserError(f'This run has no environment "{env}". {hint}')
    if not isinstance(config, Config):
        return Sampling(), config.system_prompt
    env = env or next(iter(config.env))
    return config.sampling_for(env), config.env[env].system_prompt
