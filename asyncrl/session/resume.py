"""Checks that a run folder may be resumed with this config, and finds the step from which it goes on."""

import json
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from asyncrl.config.changes import describe_changes
from asyncrl.config.schema import Training
from asyncrl.runtime.errors import UserError
from asyncrl.session.first_release import is_first_release_run, record_defaults
from asyncrl.session.live_settings import forget_replaced_settings
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import write_changes
from asyncrl.store.status import last_results
from asyncrl.types import Fate

log = logging.getLogger(__name__)

PAUSED = "paused"
"""The ledger's fact that says why the run is paused."""

_NOT_RECORDED = ("run_dir", "learner.listen")
_ADVICE = "Change it back, or set a new run_dir."


@dataclass
class ResumePoint:
    """Where a run stands when it starts. A new run stands at step 0."""

    run_id: str
    step: int
    checkpoint: bytes | None
    """The trainer's state at `step`. It is None at step 0, and once the trainer has loaded it."""
    results: dict[str, Any]
    """The fields of the status that come from the last step and the last evaluation."""
    last_evaluation: Mapping[str, Any] | None
    fates: Mapping[Fate, int]
    paused: str | None = None
    """Why the run is paused, if it is."""

    @classmethod
    def read(cls, ledger: Ledger, step: int, checkpoint: bytes | None) -> Self:
        """Reads where the run stands. The ledger must have been rewound to `step`."""
        run_id = ledger.fact("run", secrets.token_hex(8))
        results = last_results(ledger)
        last_evaluation = ledger.evaluations().get(results.get("eval_step", -1))
        return cls(run_id, step, checkpoint, results, last_evaluation, ledger.fates(), ledger.known(PAUSED))

    @property
    def elapsed(self) -> float:
        """The seconds that the steps up to here took."""
        return float(self.results.get("elapsed", 0.0))


def require_same_run(config: Training, stage: str, model_fingerprint: str, ledger: Ledger) -> None:
    """Refuses a change of anything that the stored groups and checkpoints depend on. A new run records these."""
    ledger.require_sound()
    first_stage = ledger.fact("stage", stage)
    if first_stage != stage:
        command = "train" if first_stage == "rl" else first_stage
        raise UserError(
            f"{config.run_dir} is a run of `asyncrl {command}`. Set a new run_dir, and name that as adapter."
        )

    model = {"name": config.model, "revision": config.revision, "fingerprint": model_fingerprint}
    first_model = ledger.fact("model", model)
    if first_model["fingerprint"] != model_fingerprint:
        when = f'at revision = "{first_model["revision"]}"' if first_model["revision"] else "as it was then"
        raise UserError(f'{config.run_dir} began with another model ("{first_model["name"]}" {when}). {_ADVICE}')

    has_groups = ledger.last_recorded_step() > 0 or any(entry.stored for entry in ledger.unbatched())
    if not has_groups:
        ledger.forget("image_args")  # nothing depends on them yet, and they may be why no group has come
    record_defaults(ledger)
    # The first release's table had another meaning, and `with_start_lora` has compared the config with that.
    lora = {} if is_first_release_run(ledger) else config.lora.model_dump()
    fixed = {f"lora.{key}": value for key, value in lora.items()}
    fixed["seed"] = config.seed
    fixed["image_args"] = config.resolved()["image_args"]
    for key, value in fixed.items():
        first_value = ledger.fact(key, value)
        if first_value is None and value is not None:
            raise UserError(f"{config.run_dir} began without {key}. Leave it out, or set a new run_dir.")
        if first_value != value:
            raise UserError(f"{config.run_dir} began with {key} = {json.dumps(first_value)}. {_ADVICE}")


def newest_checkpoint(folder: RunFolder, ledger: Ledger) -> tuple[int, bytes | None]:
    """Returns the step and the content of the newest sound checkpoint, or (0, None)."""
    step, checkpoint = Checkpoints(folder.checkpoints).newest() or (0, None)
    recorded = ledger.last_recorded_step()
    if step > recorded:
        raise UserError(
            f"The checkpoint is of step {step}, but {folder.ledger} ends at {recorded}. Restore the two together."
        )
    return step, checkpoint


def record_settings(config: Training, derived: Mapping[str, Any], folder: RunFolder, ledger: Ledger) -> None:
    """Writes config.toml and logs what has changed since the last start. `derived` describes the data and code."""
    settings = {key: value for key, value in config.flattened().items() if key not in _NOT_RECORDED}
    forget_replaced_settings(ledger, settings)
    changes = ledger.record_settings({**settings, **derived})
    if changes:
        log.info("Changed from step %d on: %s.", ledger.last_recorded_step() + 1, describe_changes(changes))
    folder.write_config(config)
    write_changes(folder.changes, ledger)


def leave_finished_run(config: Training, folder: RunFolder, ledger: Ledger) -> None:
    """Says that no step is left. The run keeps the config that trained it, unless that file is lost."""
    log.info(
        "This run has no steps left, so its saved config stays as it is. To train on, give it more steps or epochs, "
        "or a looser [stop]."
    )
    if not folder.has_whole_config():
        if folder.config.exists():
            folder.config.rename(folder.place_aside(folder.config.name))
        log.warning("%s was missing or damaged, and now has the settings of this command.", folder.config)
        folder.write_config(config)
    write_changes(folder.changes, ledger)
