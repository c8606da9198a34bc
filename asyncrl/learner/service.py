"""Starting a learner, new or resumed, and ending it."""

import asyncio
import json
import logging
import secrets
import shlex
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from asyncrl.algorithms.losses import make_loss
from asyncrl.config import Config
from asyncrl.data.rows import PROMPT_FIELDS, Fields
from asyncrl.envs.sources import Sources, open_sources
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.loop import Loop, planned_steps
from asyncrl.learner.observer import Display, Observer
from asyncrl.learner.outage import Outages
from asyncrl.learner.probes import Probes, opening_prompt
from asyncrl.learner.validator import GroupValidator
from asyncrl.learner.workers import WorkerPool
from asyncrl.models.base import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.endpoints import DEFAULT_METRICS_PORT, serving
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.sinks import tracking
from asyncrl.monitoring.summary import print_summary
from asyncrl.protocol.keys import LearnerKey, issue_key
from asyncrl.protocol.messages import Paused, Welcome
from asyncrl.protocol.sockets import LearnerSocket, listen
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of, run_in_thread
from asyncrl.session.ranks import leading, open_trainer, own_device
from asyncrl.session.resume import resume
from asyncrl.session.start import find_start, shaped_like, without_reward_head
from asyncrl.store.best import Best
from asyncrl.store.choosing import StoredAdapter
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.training.adapting import lora_config
from asyncrl.training.rank_group import RankGroup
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
    files = ModelFiles.of(config)
    if files.is_folder:
        _ = files.weights_folder
    lora_config(files, config.lora)
    return files, await open_sources(config, files)


async def run_learner(config: Config, stop: asyncio.Event, listening: Callable[[str], None]) -> None:
    """When `stop` is set it ends its step, saves and returns, and the workers wait for it to come back."""
    async with leading(config.learner, stop) as team:
        await _run(config, team, stop, listening)


async def _run(config: Config, team: RankGroup | None, stop: asyncio.Event, listening: Callable[[str], None]) -> None:
    files, sources = await preflight(config)
    device, start = own_device(config.learner), find_start(config, files)
    config = shaped_like(start, config, files)
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, device), "revision": files.commit})
    log.info("Training %s on %s in %s.", config.model, device, config.dtype)
    await first_of(stop.wait(), asyncio.to_thread(lambda: files.fingerprint))  # it may be downloading
    if stop.is_set():
        return
    folder = RunFolder(config.run_dir)
    display, settings = Display(config), config.learner
    served = settings.metrics_host, settings.metrics_port, display.meters.registry, display.health
    with (
        folder.claim(),
        listen(settings.listen or DEFAULT_ADDRESS, _key_file(config, folder)) as socket,
        serving("learner", *served, {"/targets": lambda: display.targets}, DEFAULT_METRICS_PORT),
    ):
        learner = Learner(
            config,
            files,
            start,
            sources,
            partial(open_trainer, config, files, device, team),
            socket,
            display,
            listening,
        )
        outages = Outages(folder.path, socket, display.health)
        while not stop.is_set():
            try:
                return await learner.run(stop)
            except Exception as error:
                if not is_disk_full(cause := first_cause(error)):
                    raise
            await outages.wait_for_room(cause, learner.room_needed, stop)
        log.info("Stopped. All that was acknowledged is on the disk, and the run can be resumed.")


class Learner:
    """What outlasts an outage: the socket, the data and the loaded model. Each `run` takes the rest from the folder."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        start: StoredAdapter | None,
        sources: Sources,
        make_trainer: Callable[[], Trainer],
        socket: LearnerSocket,
        display: Display,
        listening: Callable[[str], None],
    ) -> None:
        self._config, self._files, self._sources, self._make_trainer = config, files, sources, make_trainer
        self._socket, self._listening, self._folder = socket, listening, RunFolder(config.run_dir)
        self._loading: asyncio.Future[tuple[Trainer, Adapter, bytes]] | None = None
        self._start, self._display, self.room_needed = start, display, 0

    async def run(self, stop: asyncio.Event) -> None:
        config, sources, folder = self._config, self._sources, self._folder
        with Ledger.open(folder.ledger) as ledger:
            step, state = resume(config, self._files.fingerprint, self._start, sources, folder, ledger)
            intake = RolloutBuffer(config, GroupValidator(self._files, ledger), sources, ledger, step, time.monotonic())
            if step and intake.is_drained:
                log.info("This run has no steps left. To train on, give it more steps or epochs.")
            probes = Probes(opening_prompt(self._files))
            folder.keep_tokenizer(self._files.tokenizer_json)
            fleet = WorkerPool(self._socket, welcome := self._welcome(ledger), intake, probes, config.learner)
            progress = Progress(step, planned_steps(config, sources))
            with tracking(config, welcome.run, step) as track:
                observer = Observer(config, self._display, ledger, intake, fleet, progress, track)
                async with _served(fleet, observer):  # already, so that the workers load their model meanwhile
                    loaded = await first_of(stop.wait(), self._trainer(state))
                    if stop.is_set():
                        return
                    (trainer, reference), state = loaded, None
                    with progress:
                        loop = Loop(
                            config, sources, folder, ledger, intake, fleet, trainer, reference, progress, observer
                        )
                        finished = await loop.run(stop)
                    observer.state = "finished" if finished else "stopped"
            if finished:
                await fleet.dismiss("The run is finished.")
                results = ledger.step_metrics(0), ledger.evaluations(), ledger.fates()
                print_summary(folder.path, *results, Best(folder).record(), _example(loop, config))
            else:
                log.info("Stopped after step %d. The run is saved, and can be resumed.", intake.step)

    def _welcome(self, ledger: Ledger) -> Welcome:
        return Welcome(
            run=ledger.fact("run", secrets.token_hex(8)),
            config=json.dumps(self._config.resolved()),
            context=self._sources.context,
            model_fingerprint=self._files.fingerprint,
            tokenizer_fingerprint=self._files.tokenizer_fingerprint,
            env_fingerprints={name: source.env.fingerprint for name, source in self._sources.train.items()},
        )

    async def _trainer(self, state: bytes | None) -> tuple[Trainer, Adapter]:
        """Also gives the starting policy, which is the KL penalty's reference however often the run is resumed."""
        if self._loading is None:
            key = shlex.quote(str(self._folder.worker_key(self._config)))
            log.info("Workers join with: asyncrl rollout --learner %s --key %s", self._socket.address, key)
            self._listening(self._socket.address)
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)
        trainer, reference, start = await asyncio.shield(self._loading)
        self.room_needed = 6 * len(reference.data)  # a checkpoint is three times the adapter; then the adapters
        await run_in_thread(trainer.load, state or start)
        return trainer, reference

    def _load(self) -> tuple[Trainer, Adapter, bytes]:
        trainer = self._make_trainer()
        if self._start:
            trainer.start_from(without_reward_head(self._start).adapter)
        return trainer, trainer.snapshot(), trainer.save()


@asynccontextmanager
async def _served(fleet: WorkerPool, observer: Observer) -> AsyncIterator[None]:
    fleet.status = lambda: observer.status().model_dump_json()
    try:
        async with asyncio.TaskGroup() as tasks:
            duties = tasks.create_task(fleet.serve()), tasks.create_task(observer.run())
            yield
            for duty in duties:
                duty.cancel()
    except ExceptionGroup as error:
        if isinstance(first_cause(error), UserError):  # they wait for it to be mended, as after a crash
            fleet.tell_all(Paused(reason="it stopped on a fault, which its own output names"))
        raise


def _key_file(config: Config, folder: RunFolder) -> Path:
    """A first start may have been cut short between making the learner's key and admitting a worker's."""
    file = folder.learner_key(config)
    if not (config.learner.key or (file.exists() and (folder.ledger.exists() or LearnerKey.read(file).workers))):
        issue_key(folder.path)
    return file


def _example(loop: Loop, config: Config) -> tuple[str | None, str] | None:
    if loop.example is None or not loop.example[1].turns:
        return None
    problem, group = loop.example
    row, env = Fields(json.loads(problem.row)), config.env.get(problem.env)  # which a resume may have removed
    fields = [env.prompt_field] if env and env.prompt_field else PROMPT_FIELDS
    prompt = next((row[field] for field in fields if isinstance(row.get(field), str)), None)
    return prompt, group.turns[0].text
