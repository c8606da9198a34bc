"""Taking up a run folder: what may not change, what has, and from which step the run goes on."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config import Config
from asyncrl.config.schema import Training
from asyncrl.envs.sources import Sources
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import keep_start
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.choosing import StoredAdapter
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import write_changes

log = logging.getLogger(__name__)

_NOT_RECORDED = ("run_dir", "learner.listen")


def resume(
    config: Config, fingerprint: str, start: StoredAdapter | None, sources: Sources, folder: RunFolder, ledger: Ledger
) -> tuple[int, bytes | None]:
    """Gives the step, and its checkpoint unless it is 0."""
    require_same_run(config, config.stage, fingerprint, ledger)
    keep_start(config, start, folder, ledger)
    _require_same_following(config, ledger)
    step, state = newest_checkpoint(folder, ledger)
    _rewind(folder, ledger, step)
    settings: dict[str, Any] = {f"env.{name}.code": source.env.code_checksum for name, source in sources.train.items()}
    for kind, opened in (("problems", sources.train), ("held_out_problems", sources.held_out)):
        fixed = {name: source for name, source in opened.items() if source.held_out or not config.env[name].follow}
        settings |= {f"env.{name}.{kind}": source.count for name, source in fixed.items()}
    record_settings(config, settings, folder, ledger)
    return step, state


def newest_checkpoint(folder: RunFolder, ledger: Ledger) -> tuple[int, bytes | None]:
    step, state = Checkpoints(folder.checkpoints).newest() or (0, None)
    if step > (recorded := ledger.last_recorded_step()):
        raise UserError(
            f"The checkpoint is of step {step}, but the ledger ends at {recorded}. Restore the two together."
        )
    return step, state


def record_settings(config: Training, more: Mapping[str, Any], folder: RunFolder, ledger: Ledger) -> None:
    settings = {key: value for key, value in _flat(config.resolved()) if key not in _NOT_RECORDED}
    if changed := ledger.record_settings({**settings, **more}):
        log.info("Changed from step %d on: %s.", ledger.last_recorded_step() + 1, _in_words(changed))
    folder.write_config(config)
    write_changes(folder.changes, ledger)


def require_same_run(config: Training, stage: str, fingerprint: str, ledger: Ledger) -> None:
    """What the stored groups and checkpoints depend on cannot change."""
    if (first := ledger.fact("stage", stage)) != stage:
        command = "train" if first == "rl" else first
        raise UserError(
            f"{config.run_dir} is a run of `asyncrl {command}`. Set a new run_dir, and name that as adapter."
        )
    began = ledger.fact("model", {"name": config.model, "revision": config.revision, "fingerprint": fingerprint})
    advice = "Change it back, or set a new run_dir."
    if began["fingerprint"] != fingerprint:
        then = f'at revision = "{began["revision"]}"' if began["revision"] else "as it was then"
        raise UserError(f'{config.run_dir} began with another model ("{began["name"]}" {then}). {advice}')
    fixed = {f"lora.{key}": value for key, value in config.lora.model_dump().items()} | {"seed": config.seed}
    fixed |= {"image_args": config.resolved()["image_args"]}
    if not (ledger.last_recorded_step() or any(entry.stored for entry in ledger.unbatched())):
        ledger.forget("image_args")  # nothing depends on them yet, and they may be why
    for key, value in fixed.items():
        if (first := ledger.fact(key, value)) != value:
            raise UserError(f"{config.run_dir} began with {key} = {json.dumps(first)}. {advice}")


def _require_same_following(config: Config, ledger: Ledger) -> None:
    for name, env in config.env.items():  # a followed row is known by its text, and any other by its position
        if (first := ledger.fact(f"env.{name}.follow", env.follow)) != env.follow:
            raise UserError(
                f"{config.run_dir} began with env.{name}.follow = {json.dumps(first)}. Change it back, or give the "
                "environment a new name: its rows then all count as new."
            )


def _rewind(folder: RunFolder, ledger: Ledger, step: int) -> None:
    recorded = ledger.last_recorded_step()
    if not ledger.can_redo(after=step):
        other = f"go back with `asyncrl rollback {folder.path} {step}`" if step else "set a new run_dir"
        raise UserError(
            f"There is no sound checkpoint after step {step}, and the groups that would lead on to step {recorded} "
            f"are no longer kept. Restore a later checkpoint, or {other}."
        )
    ledger.rewind(step)
    if recorded:
        again = f", and doing steps {step + 1} to {recorded} again from their stored groups" if recorded > step else ""
        log.info("Resuming after step %d%s.", step, again)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _in_words(changed: Mapping[str, list[Any]]) -> str:
    """An environment that came or went is named once, without its settings."""
    whole = {key.removesuffix("kind"): pair for key, pair in changed.items() if key.endswith(".kind") and None in pair}
    words = [f"{table[:-1]} {'added' if before is None else 'removed'}" for table, (before, _) in whole.items()]
    for key, pair in changed.items():
        if not key.startswith(tuple(whole)):
            before, now = ("unset" if value is None else json.dumps(value) for value in pair)
            words.append(f"{key} from {before} to {now}")
    return ", ".join(words)
