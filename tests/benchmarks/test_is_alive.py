"""The trials that kill a learner go on only once it has let go of its run folder."""

import sys

import psutil

from benchmarks.harness.runs import is_alive, wait_until

ENDS_ITS_MAIN_THREAD = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=(60,)).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_process_is_alive_until_its_last_thread_has_ended():
    with psutil.Popen([sys.executable, "-c", ENDS_ITS_MAIN_THREAD]) as process:
        try:
            wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
            assert is_alive(process)
        finally:
            process.kill()
        wait_until(lambda: not is_alive(process))
