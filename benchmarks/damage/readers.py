"""Runs each command that reads a run folder, and returns its result in a form that two runs of it can be compared in.

All but `train` are called in this process, where a `UserError` is what the command line shows with status 1.
"""

import asyncio
import hashlib
import io
import json
import logging
import os
import re
import shutil
from contextlib import redirect_stdout, suppress

import aiohttp
import psutil

from asyncrl.algorithms.step_settings import StepSettings
from asyncrl.algorithms.update import update
from asyncrl.cli.evaluate.command import EvalRequest, evaluate
from asyncrl.cli.export.command import export
from asyncrl.cli.report.page import write_report
from asyncrl.cli.rollback import list_checkpoints, roll_back
from asyncrl.cli.sample import sample
from asyncrl.cli.serve.command import ServeRequest, serve_run
from asyncrl.cli.status import of_folder
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.keys import WorkerKey
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.session.choosing import choose, of_run
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer
from benchmarks.harness.forking import fork_command
from benchmarks.harness.runs import kill_family, read_jsonl, until
from benchmarks.harness.tiny import CPU

log = logging.getLogger("asyncrl")


class Readers:
    """The commands that read any kind of run, on a project whose sound run has finished `steps` steps."""

    def __init__(self, project, steps):
        self._project = project
        self._run = project.run
        self._steps = steps
        self._sound_listing = []

    def by_name(self):
        """Returns a coroutine function for each command line."""
        return {
            "status": self._status,
            "report": self._report,
            "export": lambda: self._export("latest"),
            "export best": lambda: self._export("best"),
            "export 4": lambda: self._export("4"),
            "sample": self._sample,
            "serve": self._serve,
            "rollback": self._list_checkpoints,
            "rollback 2": lambda: self._roll_back(2),
        }

    async def _status(self):
        return of_folder(self._run).model_dump(exclude={"time", "checkpoint_step"})

    async def _report(self):
        write_report(self._run)
        page = (self._run / "report.html").read_text()
        return re.sub(r"[Cc]heckpoint.{0,40}?\d+", "", page)  # The status says which checkpoint is the newest.

    async def _export(self, which):
        target = self._project.folder / "exported"
        shutil.rmtree(target, ignore_errors=True)
        export(self._run, target, which, False, "float32")
        return {file.name: _digest(file) for file in target.iterdir()}

    async def _sample(self):
        return await sample(self._run, "Say 1.", [], env=None, count=1, temperature=0, max_tokens=32, base=False)

    async def _serve(self):
        with redirect_stdout(io.StringIO()) as output:
            return await first_of(serve_run(ServeRequest(self._run, port=0), asyncio.Event()), _ask_server(output))

    async def _list_checkpoints(self):
        """Returns the lines that the first call, on the sound run, did not print, and how many files have no line.

        A missing checkpoint changes neither, because it looks like one that the run did not keep.
        """
        with redirect_stdout(io.StringIO()) as output:
            list_checkpoints(self._run)
        listed = [line for line in output.getvalue().splitlines() if line.startswith("step")]
        unlisted = len(list((self._run / "checkpoints").iterdir())) - len(listed)
        self._sound_listing = self._sound_listing or listed
        return [line for line in listed if line not in self._sound_listing], unlisted

    async def _roll_back(self, step):
        roll_back(self._run, step)
        aside = self._run / "set-aside" / f"step-{self._steps}"
        weights = [*self._run.glob("*/adapter_model.safetensors"), *aside.glob("*/adapter_model.safetensors")]
        weights = [file for file in weights if file.parent.name != "start"]
        return {
            "metrics": self._project.metrics(),
            "metrics set aside": _digest(aside / "metrics.jsonl"),
            "weights": {str(file.relative_to(self._run)): _digest(file) for file in weights},
        }


class RlReaders(Readers):
    """Adds the commands for an RL run, which was trained with these `settings`."""

    def __init__(self, project, settings, steps):
        super().__init__(project, steps)
        self._one_more_step = [*settings, f"steps={steps + 1}"]
        self._no_more_steps = [*settings, f"steps={steps}"]
        config = project.load(*settings)
        self._trainer = Trainer(ModelFiles(config.model), config.lora, "float32", CPU, config.seed)
        self._start = choose(config.adapter, None).adapter
        self._checkpoint = Checkpoints(self._run / "checkpoints").read(steps)

    def by_name(self):
        return super().by_name() | {
            "learner": lambda: self._learner(self._one_more_step),
            "learner, finished": lambda: self._learner(self._no_more_steps),
            "train": self._train,
            "rollouts": self._rollouts,
            "eval": lambda: self._eval("latest", "start"),
        }

    async def _learner(self, settings):
        WorkerKey.read(self._run / "worker.key")  # `asyncrl rollout` does this first, whatever the learner does.
        async with self._project.learner(*settings) as learner:
            learner.add_worker()  # A finished run needs one too, if it has to redo its last evaluation.
            await learner.finished
        return self._resumed()

    async def _train(self):
        output = self._project.folder / "train.log"
        output.write_text("")
        arguments = ["train", self._project.config, *self._one_more_step]
        process = fork_command(arguments, self._project.folder, output, output)
        try:
            await until(lambda: not process.is_alive(), 600)
        finally:
            if process.is_alive():
                with suppress(psutil.NoSuchProcess):
                    kill_family(psutil.Process(process.pid))
        text = output.read_text(errors="replace")
        if "Traceback" in text or process.exitcode not in (0, 1):
            raise RuntimeError(text)
        if process.exitcode == 1:
            raise UserError(text.partition("error: ")[2].strip())
        for warning in re.findall(r"^warning: (.*)", text, re.MULTILINE):
            log.warning("%s", warning)
        return self._resumed()

    def _resumed(self):
        try:
            return self._describe_folder()
        except UserError as error:
            raise RuntimeError(f"The resume left this behind: {error}") from None

    def _replayed(self):
        """Returns the weights to which the sound run's last checkpoint and any new step lead."""
        self._trainer.load(self._checkpoint)
        with Ledger.open(self._run / "ledger.sqlite") as ledger:
            entries, settings = ledger.recorded_step(self._steps + 1)
        if entries:
            groups = [entry.group for entry in entries]
            update(self._trainer, groups, StepSettings.from_recorded(settings), self._start)
        return self._trainer.snapshot()

    def _describe_folder(self):
        """A new step's samples are random, so its weights are compared with a replay."""
        folder = RunFolder(self._run)
        lines = self._project.metrics()
        best = of_run(folder, "best")
        return {
            "is_as_replayed": of_run(folder, "latest").adapter == self._replayed(),
            "start": choose(str(folder.start), None).adapter.checksum,
            "rates": [line.get("learning_rate") for line in lines],
            "losses": [line.get("loss") for line in lines[: self._steps + 1]],
            "changes": [change["settings"] for change in read_jsonl(folder.changes)],
            "config": folder.read_config().resolved(),
            "best": (best.step, best.adapter.checksum),
            "tokenizer": _digest(folder.tokenizer),
        }

    async def _rollouts(self):
        return self._project.rollouts()

    async def _eval(self, adapter, against):
        request = EvalRequest(str(self._run), [], adapter, against, [], 1, 0.0, None, 1.0, None)
        output = self._project.folder / "eval.json"
        stdout = os.dup(1)  # The command takes over this descriptor.
        try:
            with output.open("w") as file:
                os.dup2(file.fileno(), 1)
                await evaluate(request, True, asyncio.Event())
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        return json.loads(output.read_text())


class StageReaders(Readers):
    """Adds the stage's own command. `train(steps)` runs it to that step."""

    def __init__(self, project, stage, train, steps):
        super().__init__(project, steps)
        self._stage = stage
        self._train = train

    def by_name(self):
        commands = super().by_name() | {
            "stage": lambda: self._resume(self._steps + 1),
            "stage, finished": lambda: self._resume(self._steps),
        }
        if self._stage == "offline":  # It has no evaluations.
            del commands["export best"]
        if self._stage == "reward-model":  # It writes no text.
            del commands["sample"], commands["serve"]
        return commands

    async def _resume(self, steps):
        """A stage's steps are not random, so the weights must be those that the sound run reaches."""
        await self._train(steps)
        folder = RunFolder(self._run)
        weights = {name: _digest(self._run / name / "adapter_model.safetensors") for name in ("best", "start")}
        return weights | {
            "latest": of_run(folder, "latest").adapter.checksum,
            "losses": [(line.get("loss"), line.get("eval_loss")) for line in self._project.metrics()],
            "changes": [change["settings"] for change in read_jsonl(folder.changes)] if steps > self._steps else [],
            "config": folder.read_config().resolved(),
        }


async def _ask_server(output):
    """Returns which adapter the server says that it serves, and its greedy reply."""
    match = await until(lambda: re.search(r"Serving (.*) at (http://127\.0\.0\.1:\d+/v1)", output.getvalue()))
    request = {"model": "run", "messages": [{"role": "user", "content": "Say 1."}], "temperature": 0, "max_tokens": 32}
    async with aiohttp.ClientSession() as session, session.post(f"{match[2]}/chat/completions", json=request) as reply:
        return match[1], (await reply.json())["choices"][0]["message"]


def _digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None
