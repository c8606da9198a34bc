"""Starting a learner, new or resumed, and ending it."""

import asyncio
import json
import logging
import secrets
import shlex
import time
from collections.abc import Callable
from pathlib import Path

import torch

from asyncrl.config import Config
from asyncrl.envs.rows import PROMPT_FIELDS
from asyncrl.envs.sources import Sources, open_sources
from asyncrl.errors import UserError, first_cause
from asyncrl.learner.fleet import Fleet
from asyncrl.learner.intake import Intake
from asyncrl.learner.loop import Loop, planned_steps
from asyncrl.learner.probes import Probes, opening_prompt
from asyncrl.models.files import ModelFiles
from asyncrl.models.network import claim_device, pick_device, pick_dtype
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.summary import print_summary
from asyncrl.process import first_of
from asyncrl.protocol.keys import LearnerKey, issue_key
from asyncrl.protocol.messages import Welcome
from asyncrl.protocol.sockets import listen
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.training.adapting import lora_config
from asyncrl.training.losses import make_loss
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"


async def preflight(config: Config) -> tuple[ModelFiles, Sources]:
    """Find every fault that can be found without loading weights."""
    make_loss(config.loss)
    pick_device(config.learner)
    if config.learner.key:
        LearnerKey.read(Path(config.learner.key))
    RunFolder(config.run_dir).require_usable()
    files = ModelFiles(config.model, config.revision)
    if files.is_folder:
        _ = files.weights_folder
    lora_config(files, config.lora)
    return files, await open_sources(config, files)


async def run_learner(config: Config, stop: asyncio.Event, listening: Callable[[str], None]) -> None:
    """When `stop` is set it ends its step, saves and returns, and the workers wait for it to come back."""
    files, sources = await preflight(config)
    device = claim_device(config.learner)
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, device), "revision": files.commit})
    log.info("Training %s on %s in %s.", config.model, device, config.dtype)
    fingerprint = await first_of(stop.wait(), asyncio.to_thread(lambda: files.fingerprint))  # it may be downloading
    if stop.is_set():
        return
    folder = RunFolder(config.run_dir)
    with (
        folder.claim(),
        listen(config.learner.listen or DEFAULT_ADDRESS, _key_file(config, folder)) as socket,
        Ledger.open(folder.ledger) as ledger,
    ):
        _require_same_run(config, fingerprint, ledger)
        folder.write_config(config)
        step, state = Checkpoints(folder.checkpoints).newest() or (0, None)
        _rewind(ledger, step)
        intake = Intake(config, files, sources, ledger, step, time.monotonic())
        if step and intake.is_drained:
            log.info("This run has no steps left. To train on, give it more steps or epochs.")
        welcome = Welcome(
            run=ledger.fact("run", secrets.token_hex(8)),
            config=json.dumps(config.resolved()),
            context=sources.context,
            model_fingerprint=fingerprint,
            tokenizer_fingerprint=files.tokenizer_fingerprint,
            env_fingerprints={name: source.env.fingerprint for name, source in sources.train.items()},
        )
        fleet = Fleet(socket, welcome, intake, Probes(opening_prompt(files)), config.learner.lease_timeout)
        key = shlex.quote(str(folder.worker_key(config)))
        log.info("Workers join with: asyncrl rollout --learner %s --key %s", socket.address, key)
        listening(socket.address)
        try:
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(fleet.serve())  # already, so that the workers load their model meanwhile
                loaded = await first_of(stop.wait(), asyncio.to_thread(_load_trainer, config, files, device, state))
                if stop.is_set():
                    serving.cancel()
                    return
                (trainer, reference), state = loaded, None
                with Progress(step, planned_steps(config, sources)) as progress:
                    loop = Loop(config, sources, folder, ledger, intake, fleet, trainer, reference, progress)
                    finished = await loop.run(stop)
                serving.cancel()
        except ExceptionGroup as error:
            if isinstance(first_cause(error), UserError):  # a restart alone would not mend it
                await fleet.dismiss("The learner stopped on a fault. Its own output says which.")
            raise
        if finished:
            await fleet.dismiss("The run is finished.")
            print_summary(folder.path, ledger.step_metrics(0), ledger.evaluations(), ledger.fates(), _example(loop))
        else:
            log.info("Stopped after step %d. The run is saved, and can be resumed.", intake.step)


def _key_file(config: Config, folder: RunFolder) -> Path:
    if not config.learner.key and not folder.learner_key(config).exists():
        issue_key(folder.path)
    return folder.learner_key(config)


def _require_same_run(config: Config, fingerprint: str, ledger: Ledger) -> None:
    """What the stored groups and checkpoints depend on cannot change."""
    began = ledger.fact("model", {"name": config.model, "revision": config.revision, "fingerprint": fingerprint})
    advice = "Change it back, or set a new run_dir."
    if began["fingerprint"] != fingerprint:
        then = f'at revision = "{began["revision"]}"' if began["revision"] else "as it was then"
        raise UserError(f'{config.run_dir} began with another model ("{began["name"]}" {then}). {advice}')
    fixed = {f"lora.{key}": value for key, value in config.lora.model_dump().items()} | {"seed": config.seed}
    for key, value in fixed.items():
        if (first := ledger.fact(key, value)) != value:
            raise UserError(f"{config.run_dir} began with {key} = {json.dumps(first)}. {advice}")


def _rewind(ledger: Ledger, step: int) -> None:
    recorded = ledger.last_recorded_step()
    if step > recorded:
        raise UserError(
            f"The checkpoint is of step {step}, but the ledger ends at {recorded}. Restore the two together."
        )
    ledger.rewind(step)
    if recorded:
        again = f", and doing steps {step + 1} to {recorded} again from their stored groups" if recorded > step else ""
        log.info("Resuming after step %d%s.", step, again)


def _load_trainer(
    config: Config, files: ModelFiles, device: torch.device, state: bytes | None
) -> tuple[Trainer, Adapter]:
    """Also gives the starting policy, which is the KL penalty's reference however often the run is resumed."""
    trainer = Trainer(files, config.lora, config.dtype, device, config.seed, config.learner.pack_tokens)
    reference = trainer.snapshot()
    if state is not None:
        trainer.load(state)
    return trainer, reference


def _example(loop: Loop) -> tuple[str | None, str] | None:
    if loop.example is None:
        return None
    problem, group = loop.example
    row = json.loads(problem.row)
    prompt = next((row[field] for field in PROMPT_FIELDS if isinstance(row.get(field), str)), None)
    return prompt, group.turns[0].text
