"""Tunes glibc's allocator for a training loop. With any other C library these functions do nothing."""

import ctypes
import platform

# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MIB = 1 << 20

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Makes a step's tensors reuse the memory that the last step freed, so that no pages have to be mapped again."""
    if _libc:
        _libc.mallopt(_M_ARENA_MAX, 1)  # All threads share one heap, since each step may run in a different one.
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # Smaller blocks come from the heap.
        _libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)  # The heap keeps this much free memory.


def return_freed_memory() -> None:
    """Returns free memory to the system. Call it after work that will not recur, such as loading a model."""
    if _libc:
        _libc.malloc_trim(0)
