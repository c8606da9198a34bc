import errno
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
