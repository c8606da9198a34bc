"""Resumes an RL run: the steps after the newest checkpoint stay recorded, and are replayed from their stored groups."""

import json
import logging
from typing import Any

from asyncrl.config import Config
from asyncrl.envs.sources import Sources
from asyncrl.learner.guard import roll_back_if_due
from asyncrl.runtime.errors import UserError
from asyncrl.session.resume import ResumePoint, leave_finished_run, newest_checkpoint, record_settings, require_same_run
from asyncrl.session.session import TrainingSession
from asyncrl.session.start import store_start
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.schema import new_run_advice

log = logging.getLogger(__name__)


def resume(ledger: Ledger, session: TrainingSession[Config]) -> ResumePoint:
    """Checks the config against the run folder, and rewinds the ledger to the newest checkpoint."""
    config = session.config
    folder = session.folder
    require_same_run(config, config.stage, session.files.fingerprint, ledger)
    store_start(config, session.start, folder, ledger)
    _require_same_follow(config, ledger)
    roll_back_if_due(folder, ledger)
    step, checkpoint = newest_checkpoint(folder, ledger)
    _rewind(folder, ledger, step)
    folder.keep_tokenizer(session.files.tokenizer_json)
    return ResumePoint.read(ledger, step, checkpoint)


def record_start(ledger: Ledger, session: TrainingSession[Config], sources: Sources, has_steps_to_form: bool) -> None:
    """Records the settings of this start, unless the run is finished and so will train nothing with them."""
    if has_steps_to_form or not ledger.last_recorded_step():
        record_settings(session.config, _describe_environments(session.config, sources), session.folder, ledger)
    else:
        leave_finished_run(session.config, session.folder, ledger)


def _require_same_follow(config: Config, ledger: Ledger) -> None:
    """Refuses a change of `follow`.

    A followed row is known by its text and any other by its position, so `follow` cannot change.
    """
    for name, env in config.env.items():
        first_value = ledger.fact(f"env.{name}.follow", env.follow)
        if first_value != env.follow:
            raise UserError(
                f"{config.run_dir} began with env.{name}.follow = {json.dumps(first_value)}. Change it back, or give "
                "the environment a new name: its rows then all count as new."
            )


def _rewind(folder: RunFolder, ledger: Ledger, step: int) -> None:
    recorded = ledger.last_recorded_step()
    if not ledger.can_redo(after=step):
        remedy = f"Or go back with `asyncrl rollback {folder.path} {step}`." if step else new_run_advice(folder.path)
        raise UserError(
            f"{folder.checkpoints} has no sound checkpoint after step {step}, and the groups that would lead on to "
            f"step {recorded} are no longer kept. Restore a later checkpoint. {remedy}"
        )
    ledger.rewind(step)
    if recorded > step:
        log.info(
            "Resuming after step %d, and doing steps %d to %d again from their stored groups.", step, step + 1, recorded
        )
    elif recorded:
        log.info("Resuming after step %d.", step)


def _describe_environments(config: Config, sources: Sources) -> dict[str, Any]:
    """Returns each environment's code and numbers of problems, and each teacher's weights, to record any change."""
    described: dict[str, Any] = {}
    for name, source in sources.train.items():
        described[f"env.{name}.code"] = source.env.code_checksum
        if not config.env[name].follow:
            described[f"env.{name}.problems"] = source.count
    for name, source in sources.held_out.items():
        described[f"env.{name}.held_out_problems"] = source.count
    for name, fingerprint in sources.teacher_fingerprints.items():
        described[f"teacher.{name}.weights"] = fingerprint[:12]
    return described
