"""Makes one folder's disk look full to this process, from a chosen write, sync or new file on. It needs gcc."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEVER = 1 << 62
_SOURCE = Path(__file__).with_suffix(".c")


def preload():
    """Starts this program again with the library in place, unless it is there."""
    if hasattr(ctypes.CDLL(None), "filling_limit"):
        return
    library = Path(tempfile.mkdtemp(), "filling_disk.so")
    subprocess.run(["gcc", "-shared", "-fPIC", "-O2", "-o", library, _SOURCE, "-ldl"], check=True)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"LD_PRELOAD": str(library)})


class FillingDisk:
    """The disk of a folder, which is full after this many calls that need space."""

    def __init__(self, folder, limit=NEVER):
        library = ctypes.CDLL(None)
        self._calls = ctypes.c_long.in_dll(library, "filling_calls")
        self._limit = ctypes.c_long.in_dll(library, "filling_limit")
        self._calls.value = 0
        self._limit.value = limit
        (ctypes.c_char * 4096).in_dll(library, "filling_folder").value = os.fsencode(folder)

    @property
    def calls(self):
        return self._calls.value

    @property
    def is_full(self):
        return self._calls.value > self._limit.value

    def make_room(self):
        self._limit.value = NEVER
