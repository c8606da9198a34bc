"""`asyncrl sample`: replies from a run's newest adapter, prompted as in training."""

import logging
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.env import Sampling
from asyncrl.config.services import Rollout
from asyncrl.config.stages import RewardModelConfig
from asyncrl.data.rows import as_prompt
from asyncrl.engines.standalone import EngineConfig, running_engine
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.runtime.tasks import gather
from asyncrl.store.folder import RunFolder
from asyncrl.types import SamplingParams
from asyncrl.weights.adapter import read_peft_folder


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
    folder = RunFolder.existing(run)
    config = folder.read_config()
    if isinstance(config, RewardModelConfig):
        raise UserError(
            f"{run} is a reward model. Score replies with: asyncrl grade judged FILE judge.classifier={run}"
        )
    if env is not None and env not in (known := getattr(config, "env", {})):
        raise UserError(f'This run has no environment "{env}". {suggestion(env, known) if known else ""}')
    if isinstance(config, Config):
        env = env or next(iter(config.env))
        sampling, system_prompt, rollout = config.sampling_for(env), config.env[env].system_prompt, config.rollout
    else:
        sampling, system_prompt, rollout = Sampling(), config.system_prompt, Rollout()
    adapter, files = None if base else read_peft_folder(folder.adapter), ModelFiles.of(config)
    renderer = Renderer.of(files, config.template_args, system_prompt, sampling.stop)
    observation = renderer.build_generation_prompt(as_prompt([{"role": "user", "content": prompt, "images": images}]))
    params = SamplingParams(max_tokens or sampling.max_tokens, temperature, renderer.get_stop_sequences())
    embedded = Rollout(engine="torch", max_sequences=rollout.max_sequences)
    async with running_engine(
        EngineConfig(config.model, config.dtype, config.lora, embedded), files, level=logging.DEBUG
    ) as engine:
        if adapter:
            await engine.load(1, adapter)
        replies = await gather(engine.sample(observation, params) for _ in range(count))
    return [files.reply_text(reply.tokens) for reply in replies]
