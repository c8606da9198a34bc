import asyncio
import errno
import gc
import threading

import pytest

from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread


def record_step(ledger, step):
    ledger.record_step(step, [], "{}")


def fill_disk(ledger):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_call_sees_the_writes_that_were_submitted_before_it(tmp_path):
    may_go_on = threading.Event()
    async with LedgerThread.open(tmp_path / "ledger") as ledger:
        ledger.submit(lambda _: may_go_on.wait(30))
        ledger.submit(record_step, 1)
        may_go_on.set()
        assert await ledger.call(Ledger.last_recorded_step) == 1


async def test_nothing_is_written_after_a_write_that_failed(tmp_path):
    with pytest.raises(OSError, match="No space"):
        async with LedgerThread.open(tmp_path / "ledger") as ledger:
            ledger.submit(record_step, 1)
            ledger.submit(fill_disk)
            ledger.submit(record_step, 2)
    with Ledger.open(tmp_path / "ledger") as reopened:
        assert reopened.last_recorded_step() == 1


async def test_call_that_fails_after_its_caller_was_cancelled_is_raised_later_and_not_logged(tmp_path, caplog):
    may_go_on = threading.Event()

    async def cancel_a_call_that_will_fail():
        async with LedgerThread.open(tmp_path / "ledger") as ledger:
            ledger.submit(lambda _: may_go_on.wait(30))
            caller = asyncio.create_task(ledger.call(fill_disk))
            await asyncio.sleep(0)
            caller.cancel()
            await asyncio.wait([caller])
            may_go_on.set()

    with pytest.raises(OSError, match="No space") as raised:
        await cancel_a_call_that_will_fail()
    # asyncio logs a future's error when it frees the future, which the traceback and the loop's last turn still hold.
    del raised
    await asyncio.sleep(0)
    gc.collect()
    assert "never retrieved" not in caplog.text
