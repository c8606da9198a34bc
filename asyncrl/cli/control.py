"""Sends a command to a running learner for `asyncrl control`, through its folder or over the network."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import get_args

from asyncrl.cli.asking import ask_learner
from asyncrl.config.changes import describe_changes
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.messages import Action, Command, CommandReply
from asyncrl.protocol.record import Record
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import LIVE_SETTINGS, Ledger
from asyncrl.store.mailbox import Mailbox
from asyncrl.store.status import read_status

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 3


def make_command(words: Sequence[str]) -> Command:
    """Returns the command that an action and its settings make. Its id sorts by time."""
    actions = get_args(Action)
    if not words:
        raise UserError(f"Name an action: {', '.join(actions)}.")
    action, *settings = words
    if action == "forget":
        raise UserError("Write it as: asyncrl control RUN forget")
    if action not in actions:
        raise UserError(f'There is no action "{action}". {suggestion(action, actions)}')
    if action == "set" and not settings:
        raise UserError("Name the settings to change, such as: set optimizer.learning_rate=1e-5")
    if action != "set" and settings:
        raise UserError(f'"{action}" takes nothing more. To change {settings[0]}, use the action "set".')
    command_id = f"{time.time_ns()}-{secrets.token_hex(4)}"
    return Command.model_validate({"id": command_id, "action": action, "settings": settings})


async def control_folder(run: Path, command: Command, timeout: float) -> str:
    """Has the learner of this folder carry out the command, and returns what it says. It waits for a stop to end."""
    folder = RunFolder.existing(run)
    text = await _outcome(_exchange_files(folder, command), timeout)
    if command.action != "stop":
        return text
    deadline = time.monotonic() + timeout
    while folder.is_claimed():
        if time.monotonic() > deadline:
            raise UserError(f"The run has not ended its step in {timeout:g} s. It will stop once it has.")
        await asyncio.sleep(_POLL_SECONDS)
    status = read_status(folder, is_running=False)
    return f"The run has stopped after step {status.step}. Its newest checkpoint is of step {status.checkpoint_step}."


def forget_live_settings(run: Path) -> str:
    """Has the next start take every setting from its own config. The run must not be going on."""
    folder = RunFolder.existing(run)
    with folder.claim("Stop it first, or change the settings back with set."), Ledger.open(folder.ledger) as ledger:
        changes = ledger.known(LIVE_SETTINGS)
        if not changes:
            return "The run has no live change to forget."
        ledger.set_fact(LIVE_SETTINGS, {})
    return f"The next start will not keep these changes: {describe_changes(changes)}."


async def control_learner(address: str, key: WorkerKey, command: Command, timeout: float) -> str:
    """Has the learner at this address carry out the command, and returns what it says."""

    def is_final(answer: Record) -> bool:
        return not (isinstance(answer, CommandReply) and answer.state == "waiting")

    return await _outcome(ask_learner(address, key, command, is_final), timeout)


async def _outcome(exchange: Awaitable[Record], timeout: float) -> str:
    notice = asyncio.get_running_loop().call_later(_NOTICE_SECONDS, log.info, "Waiting for the learner.")
    try:
        async with asyncio.timeout(timeout):
            reply = await exchange
    except TimeoutError:
        raise UserError(
            f"The learner has not answered in {timeout:g} s, so the command is withdrawn. It acts only between steps. "
            "See `asyncrl status`, or raise --timeout."
        ) from None
    finally:
        notice.cancel()
    if not isinstance(reply, CommandReply):
        raise UserError(f"The learner takes no command, because {getattr(reply, 'reason', 'it is too old')}.")
    if reply.state == "refused":
        raise UserError(reply.text)
    return reply.text


async def _exchange_files(folder: RunFolder, command: Command) -> CommandReply:
    mailbox = Mailbox(folder)
    try:
        while True:
            is_running = folder.is_claimed()
            if reply := mailbox.reply_to(command):
                return reply
            if not is_running:
                raise UserError(f"No learner is running in {folder.path}. Start the run first.")
            mailbox.post(command)
            await asyncio.sleep(_POLL_SECONDS)
    except OSError as error:
        raise UserError(f"Cannot write in {folder.control}: {error.strerror}.") from None
    finally:
        mailbox.withdraw(command)
