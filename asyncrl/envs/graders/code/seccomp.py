"""A system call filter that keeps code to one process, so that its limits on memory and time are the whole.

It also denies the ways to hold memory outside an address space, and new namespaces.
"""

import errno
import platform
import struct

_CLONE_THREAD, _CLONE3 = 0x10000, 435
# The audit architecture, clone, and what is denied: fork, vfork, unshare, memfd_create, memfd_secret, shmget, msgget,
# semget, io_uring_setup, keyctl, add_key, request_key, bpf, perf_event_open, ptrace.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 319, 447, 29, 68, 64, 425, 250, 248, 249, 321, 298, 101)),
    "aarch64": (0xC00000B7, 220, (97, 279, 447, 194, 186, 190, 425, 219, 217, 218, 280, 241, 117)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000


def program() -> bytes | None:
    """In classic BPF. None on a machine whose numbers are not known."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, clone, denied = _MACHINES[platform.machine()]
    deny = _RETURN, 0, 0, _FAIL_WITH | errno.EPERM
    instructions = [
        *[(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), deny],
        *[(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, 0x40000000), deny],  # the x32 calls
        # Its flags cannot be looked at. Told that there is no such call, libc makes threads with clone.
        *[(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)],
        *[instruction for number in denied for instruction in ((_IF_EQUAL, 0, 1, number), deny)],
        *[(_IF_EQUAL, 0, 3, clone), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), deny],
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
