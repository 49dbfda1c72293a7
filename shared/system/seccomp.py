"""Has the kernel stop a process at its system calls, so that another can allow or refuse each.

It needs no privilege. libseccomp knows each machine's calls by name, and compiles the filter.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from envloom.shared.system.files import scratch_file
from envloom.shared.system.kernel import LINUX, libc

EQUAL, ABOVE, MASKED = 4, 6, 7  # how a `Condition` compares
_ALLOW, _NOTIFY = 0x7FFF_0000, 0x7FC0_0000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER = 38, 1, 4, 8
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC050_2100, 0xC018_2101, 0x4018_2103
_NOTICE = struct.Struct("QIIiIQ6Q")
_MACHINES, _OLDEST_KERNEL = ("x86_64", "aarch64", "riscv64"), [5, 9]


class Condition(ctypes.Structure):
    """Holds if an argument is equal to or above ``value``, or masked by it gives ``rest``."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("rest", ctypes.c_uint64),
    )


class Call(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    name: str
    arguments: tuple[int, ...]


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    return library


@functools.cache
def lacking() -> str | None:
    """Says what this machine would need, if it cannot do this."""
    version = [int(x) for x in re.findall(r"\d+", os.uname().release)[:2]]
    if not LINUX or os.uname().machine not in _MACHINES or version < _OLDEST_KERNEL:
        return "Linux 5.9 or later on x86-64, ARM64 or RISC-V"
    try:
        _library().seccomp_notify_fd  # noqa: B018
    except (OSError, AttributeError):
        return "libseccomp 2.5 or later (the package libseccomp2 or libseccomp)"
    return None


def stop_all_but(allowed: Iterable[tuple[str, Condition | None]]) -> int:
    """From now on, every other call of this process waits. Returns a ``Listener``'s descriptor."""
    library, compiled = _library(), scratch_file("envloom-filter")
    rules, number = ctypes.c_void_p(library.seccomp_init(_NOTIFY)), _number_of
    for name, condition in allowed:
        if number(name) >= 0:  # ARM has no `stat`, for one
            conditions = (1, ctypes.byref(condition)) if condition else (0, None)
            library.seccomp_rule_add_array(rules, _ALLOW, number(name), *conditions)
    library.seccomp_export_bpf(rules, compiled)
    code = ctypes.create_string_buffer(os.pread(compiled, 1 << 16, 0))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _NEW_LISTENER | _SPEC_ALLOW
    if (listener := libc.syscall(number("seccomp"), _SET_MODE_FILTER, flags, program)) < 0:
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def _number_of(name: str) -> int:
    return _library().seccomp_syscall_resolve_name(name.encode())


@functools.cache
def _name_of(number: int) -> str:
    return (_library().seccomp_syscall_resolve_num_arch(0, number) or b"").decode()


class Listener(NamedTuple):
    """The other process's end. A call that a signal has interrupted needs no answer."""

    descriptor: int

    def receive(self) -> Call | None:
        try:
            fields = _NOTICE.unpack(fcntl.ioctl(self.descriptor, _RECEIVE, bytes(_NOTICE.size)))
        except (FileNotFoundError, InterruptedError):
            return None
        return Call(fields[0], _name_of(fields[3]), fields[6:])

    def answer(self, call: Call, result: int | None) -> None:
        """None lets the call go on. Otherwise it returns this, or fails with a negative errno."""
        value, error = max(result or 0, 0), min(result or 0, 0)
        with contextlib.suppress(FileNotFoundError):
            reply = struct.pack("QqiI", call.id, value, error, result is None)
            fcntl.ioctl(self.descriptor, _SEND, reply)

    def give(self, call: Call, descriptor: int) -> int:
        """Gives the caller a copy of a descriptor, and returns the number that it has there."""
        request = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, os.O_CLOEXEC))
        return fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, request)
