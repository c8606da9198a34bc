"""Runs the learner: checks the config, opens its socket, resumes its run folder, and trains in a `TrainingSession`."""

import asyncio
import json
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.algorithms.losses import make_loss
from asyncrl.config import Config
from asyncrl.data.rows import PROMPT_FIELDS, Fields
from asyncrl.envs.sources import Sources, open_sources
from asyncrl.learner.components import Components, build_components
from asyncrl.learner.evaluation import require_held_out_for_stop_rules
from asyncrl.learner.guard import Collapsed
from asyncrl.learner.loop import LearnerLoop
from asyncrl.learner.resume import record_start, resume
from asyncrl.learner.router import answer_with_pause
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.device import pick_device
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.summary import print_summary
from asyncrl.protocol.group import Group
from asyncrl.protocol.keys import LearnerKey, issue_key
from asyncrl.protocol.learner_socket import LearnerSocket, listen
from asyncrl.protocol.messages import Paused
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.session.first_release import with_first_release_maths, with_first_release_prompts
from asyncrl.session.live_settings import with_live_settings
from asyncrl.session.ranks import as_rank_zero
from asyncrl.session.run import TrainingRun
from asyncrl.session.session import TrainingSession
from asyncrl.session.start import as_the_run_began, find_start
from asyncrl.session.teachers import find_teachers
from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.types import Problem

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"


async def run_learner(config: Config, stop: asyncio.Event, on_listening: Callable[[str], None]) -> None:
    """Runs the learner until the run is finished.

    When `stop` is set, the learner ends its step, saves and returns. Its workers wait for it to come back.

    `on_listening` is given the learner's address once workers can join.
    """
    async with as_rank_zero(config.learner, stop) as ranks:
        config, files, sources = await preflight(config)
        start = find_start(config, files)
        session = TrainingSession(as_the_run_began(start, config, files), files, start, ranks, stop)
        await session.download_model()
        if not stop.is_set():
            await LearnerService(session, sources, on_listening).run()


async def preflight(config: Config) -> tuple[Config, ModelFiles, Sources]:
    """Finds every fault that can be found without loading weights, and opens the data.

    The returned config has the changes that were made while the run was going on.
    """
    RunFolder(config.run_dir).require_usable()
    config = with_live_settings(with_first_release_maths(config))
    make_loss(config.loss)
    pick_device(config.learner)
    if config.learner.key:
        LearnerKey.read(Path(config.learner.key))
    files = ModelFiles.from_config(config)
    files.require_trainable()
    AdapterSpec(files, config.lora)  # raises if lora.targets names a layer that the model lacks
    teachers = find_teachers(config, files)
    sources = await open_sources(with_first_release_prompts(config, RunFolder(config.run_dir)), files)
    sources.teacher_fingerprints = {name: teacher.fingerprint for name, teacher in teachers.items()}
    require_held_out_for_stop_rules(config, sources.held_out)
    return config, files, sources


class LearnerService:
    """Holds what outlasts a full disk or a rollback beside the session: the socket and the data."""

    def __init__(self, session: TrainingSession[Config], sources: Sources, on_listening: Callable[[str], None]) -> None:
        self._session = session
        self._sources = sources
        self._on_listening = on_listening
        self._components: Components | None = None
        self._example: tuple[Problem, Group] | None = None

    async def run(self) -> None:
        session = self._session
        address = session.config.learner.listen or DEFAULT_ADDRESS
        with session.claim({"/targets": self._scrape_targets}), listen(address, self._key_file()) as socket:
            await session.retry_on_full_disk(
                lambda: self._train_through_collapses(socket), while_waiting=[lambda: answer_with_pause(socket)]
            )

    async def _train_through_collapses(self, socket: LearnerSocket) -> None:
        """Resumes from the folder after each collapse, which rolls the run back. The model stays loaded."""
        while True:
            try:
                await self._resume_and_train(socket)
                return
            except ExceptionGroup as error:
                if not isinstance(first_cause(error), Collapsed):
                    raise

    async def _resume_and_train(self, socket: LearnerSocket) -> None:
        session = self._session
        async with LedgerThread.open(session.folder.ledger) as ledger:
            resumed = await ledger.call(resume, session)
            components = await build_components(session, self._sources, socket, ledger, resumed)
            await ledger.call(record_start, session, self._sources, components.has_steps_to_form)
            if self._components is None:
                self._invite_workers(socket.address)
            self._components = components

            async def step_loop(run: TrainingRun) -> None:
                loop = LearnerLoop(session, components, run)
                await loop.run()
                self._example = loop.example

            try:
                is_finished = await session.train(ledger, resumed, components.monitor, step_loop, components.services)
            except ExceptionGroup as error:
                if isinstance(first_cause(error), UserError):  # workers wait for it to be mended, as after a crash
                    components.workers.broadcast(Paused(reason="it stopped on a fault, which its own output names"))
                raise
            if is_finished:
                await components.workers.dismiss("The run is finished.")
                await ledger.call(self._print_summary)

    def _key_file(self) -> Path:
        """Returns the learner's key file, and makes the keys of a new run."""
        config = self._session.config
        folder = self._session.folder
        file = folder.learner_key(config)
        if config.learner.key:
            return file
        worker_file = folder.worker_key(config)
        if worker_file.exists() and not file.exists():
            raise UserError(
                f"{file} is missing. Restore it, or delete {worker_file} too. The next start then makes a new pair, "
                "and every worker needs the new worker.key."
            )
        # A first start may have been cut short between making the learner's key and admitting a worker's.
        has_keys = file.exists() and (folder.ledger.exists() or LearnerKey.read(file).workers)
        if not has_keys:
            issue_key(folder.path)
        return file

    def _invite_workers(self, address: str) -> None:
        key_file = self._session.folder.worker_key(self._session.config)
        log.info("Workers join with: asyncrl rollout --learner %s --key %s", address, shlex.quote(str(key_file)))
        self._on_listening(address)

    def _scrape_targets(self) -> list[dict[str, Any]]:
        return self._components.monitor.scrape_targets if self._components else []

    def _print_summary(self, ledger: Ledger) -> None:
        folder = self._session.folder
        best = Best(folder).record()
        example = self._example_prompt_and_reply()
        print_summary(folder.path, ledger.step_metrics(0), ledger.evaluations(), ledger.fates(), best, example)

    def _example_prompt_and_reply(self) -> tuple[str | None, str] | None:
        """Returns a prompt and a reply from the last step. The prompt is None unless it is plain text."""
        if self._example is None:
            return None
        problem, group = self._example
        if not group.turns:
            return None
        row = Fields(json.loads(problem.row))
        env = self._session.config.env.get(problem.env)  # a resume may have removed it
        fields = [env.prompt_field] if env and env.prompt_field else PROMPT_FIELDS
        prompt = next((row[field] for field in fields if isinstance(row.get(field), str)), None)
        return prompt, group.turns[0].text
