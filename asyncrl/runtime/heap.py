"""Tunes the host's memory for a training loop. Of the C libraries' allocators, only glibc's is tuned."""

import ctypes
import os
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


def limit_cpu_kernel_caches() -> None:
    """Keeps oneDNN from holding on to a kernel for each of its last 1,024 shapes. Call it before the first product.

    Each takes 0.7 MB, and only 0.4 ms to make again. A pass uses a few dozen.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "96")


def return_freed_memory() -> None:
    """Returns free memory to the system. Call it after work that will not recur, such as loading a model."""
    if _libc:
        _libc.malloc_trim(0)
