"""A system call filter that keeps code in one process, so that the limits on that process bound all that it uses.

The filter also denies new namespaces, and the ways to hold memory outside an address space.
"""

import errno
import platform
import struct
from typing import NamedTuple


class _Architecture(NamedTuple):
    audit_id: int
    clone: int
    denied: dict[str, int]


_ARCHITECTURES = {
    "x86_64": _Architecture(
        audit_id=0xC000003E,
        clone=56,
        denied={
            "fork": 57,
            "vfork": 58,
            "unshare": 272,
            "memfd_create": 319,
            "memfd_secret": 447,
            "shmget": 29,
            "msgget": 68,
            "semget": 64,
            "io_uring_setup": 425,
            "keyctl": 250,
            "add_key": 248,
            "request_key": 249,
            "bpf": 321,
            "perf_event_open": 298,
            "ptrace": 101,
        },
    ),
    "aarch64": _Architecture(
        audit_id=0xC00000B7,
        clone=220,
        denied={  # This architecture has no fork and no vfork.
            "unshare": 97,
            "memfd_create": 279,
            "memfd_secret": 447,
            "shmget": 194,
            "msgget": 186,
            "semget": 190,
            "io_uring_setup": 425,
            "keyctl": 219,
            "add_key": 217,
            "request_key": 218,
            "bpf": 280,
            "perf_event_open": 241,
            "ptrace": 117,
        },
    ),
}
_CLONE3 = 435
_CLONE_THREAD = 0x10000
_FIRST_X32_CALL = 0x40000000

# The opcodes of classic BPF.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06

# The offsets of fields in struct seccomp_data.
_CALL_NUMBER = 0
_AUDIT_ID = 4
_FIRST_ARGUMENT = 16

# What a filter can return.
_ALLOW = 0x7FFF0000
_FAIL_WITH_ERRNO = 0x50000


def bpf_program() -> bytes | None:
    """Returns the filter in classic BPF, or None on an architecture whose system call numbers are not known."""
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None:
        return None
    deny = _instruction(_RETURN, _FAIL_WITH_ERRNO | errno.EPERM)
    instructions = [
        # Calls through another ABI have other numbers, so they are all denied.
        _instruction(_LOAD, _AUDIT_ID),
        _instruction(_JUMP_IF_EQUAL, architecture.audit_id, skip_if_true=1),
        deny,
        _instruction(_LOAD, _CALL_NUMBER),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        deny,
        # A filter cannot read clone3's flags. If libc is told that there is no such call, it makes threads with clone.
        _instruction(_JUMP_IF_EQUAL, _CLONE3, skip_if_false=1),
        _instruction(_RETURN, _FAIL_WITH_ERRNO | errno.ENOSYS),
    ]
    for call_number in architecture.denied.values():
        instructions += [_instruction(_JUMP_IF_EQUAL, call_number, skip_if_false=1), deny]
    instructions += [
        # clone may make a thread, but not a process.
        _instruction(_JUMP_IF_EQUAL, architecture.clone, skip_if_false=3),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _instruction(_JUMP_IF_ANY_BIT, _CLONE_THREAD, skip_if_true=1),
        deny,
        _instruction(_RETURN, _ALLOW),
    ]
    return b"".join(instructions)


def _instruction(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Returns a packed struct sock_filter."""
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)
