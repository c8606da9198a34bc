"""Telling glibc's allocator what a training loop needs. With any other allocator it does nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """A step's tensors then take the last step's room, whichever thread it ran in, and no page is mapped anew."""
    if _libc:
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 512 << 20)):
            _libc.mallopt(setting, value)


def return_freed_memory() -> None:
    """After work that will not come again, such as loading a model."""
    if _libc:
        _libc.malloc_trim(0)
