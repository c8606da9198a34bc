"""Runs `asyncrl feedback` or `asyncrl constitutional`."""

import asyncio
import logging

from asyncrl.config.stages import ConstitutionalConfig, FeedbackConfig, WritingConfig
from asyncrl.datagen.constitutional import ConstitutionalGenerator
from asyncrl.datagen.feedback import FeedbackGenerator
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of
from asyncrl.store.disk_space import is_disk_full

log = logging.getLogger(__name__)


async def write(config: WritingConfig, stop: asyncio.Event) -> int:
    """Generates the data and writes its files. Returns the exit status: 1 if it was stopped before it wrote them."""
    try:
        generator = open_generator(config)
        was_stopped = await first_of(generator.run(), stop.wait())
    except Exception as error:
        cause = first_cause(error)
        if is_disk_full(cause):
            raise UserError(f"The disk of {config.run_dir} is full. Make room, and run this again to go on.") from None
        raise cause from None
    if was_stopped:
        log.info("Stopped. What is done is kept, and the same command goes on from there.")
        return 1
    return 0


def open_generator(config: WritingConfig) -> ConstitutionalGenerator | FeedbackGenerator:
    """Returns the config's generator, with its rows read. It has loaded no weights and written nothing yet."""
    if isinstance(config, ConstitutionalConfig):
        return ConstitutionalGenerator(config)
    assert isinstance(config, FeedbackConfig)
    return FeedbackGenerator(config)
