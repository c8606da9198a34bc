"""Running or checking either command."""

import asyncio
import logging

from asyncrl.config.stages import ConstitutionalConfig, FeedbackConfig, WritingConfig
from asyncrl.datagen.constitutional import Constitutional
from asyncrl.datagen.feedback import Feedback
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of
from asyncrl.store.disk_space import is_disk_full

log = logging.getLogger(__name__)


async def write(config: WritingConfig, stop: asyncio.Event) -> int:
    """Gives 1 if it was stopped, since its files are then not written."""
    try:
        is_stopped = await first_of(_writer(config).run(), stop.wait())
    except Exception as error:
        if is_disk_full(first_cause(error)):
            raise UserError(f"The disk of {config.run_dir} is full. Make room, and run this again to go on.") from None
        raise first_cause(error) from None
    if is_stopped:
        log.info("Stopped. What is done is kept, and the same command goes on from there.")
    return int(bool(is_stopped))


def check_writing(config: WritingConfig) -> None:
    skipped = (writer := _writer(config)).check()
    say(f"{config.stage}: {len(writer.rows)} rows.", "bold")
    for principle in getattr(config, "principles", ()):
        say(f"  Principle: {principle}")
    say(f"The config is valid, but {skipped} rows would be skipped." if skipped else "The config is valid.")


def _writer(config: WritingConfig) -> Constitutional | Feedback:
    if isinstance(config, ConstitutionalConfig):
        return Constitutional(config)
    assert isinstance(config, FeedbackConfig)
    return Feedback(config)
