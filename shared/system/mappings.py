"""The memory that this process shares with others, and how a fork stops sharing it."""

import contextlib
import ctypes
import mmap
import os
import signal
import struct
from collections.abc import Callable
from typing import NamedTuple

from envloom.shared.system.kernel import LINUX, libc

_PIECE = 256 << 10  # copied at once, so that a large mapping does not fall into too many
_MAP_FIXED, _SA_SIGINFO, _ADDRESS_IN_SIGINFO = 0x10, 4, 16
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_handlers: list[object] = []  # the kernel holds only their addresses


class SharedMapping(NamedTuple):
    addresses: range
    name: str


def shared_mappings() -> list[SharedMapping]:
    """Lists those that can be written."""
    found = []
    # By lines, since the whole text would stay in the heap of each of a thousand workers.
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in (x for x in lines if LINUX and (b" rw-s " in x or b" rwxs " in x)):
            span, *_, name = os.fsdecode(line[:-1]).split(maxsplit=5)
            start, end = (int(x, 16) for x in span.split("-"))
            found.append(SharedMapping(range(start, end), name.removesuffix(" (deleted)")))
    return found


def copy_on_write(mappings: list[SharedMapping], tell: Callable[[SharedMapping], None]) -> None:
    """From now on, a write to one of these goes to a private copy, and calls ``tell``.

    Copying them beforehand would take as long as they are large, and would hide the write.
    """

    def on_fault(_: int, details: int, __: int) -> None:
        address = ctypes.c_size_t.from_address(details + _ADDRESS_IN_SIGINFO).value
        mapping = next((x for x in mappings if address in x.addresses), None)
        if mapping is None:  # a real crash, which now happens again
            libc.signal(signal.SIGSEGV, None)
            return
        start = address - (address - mapping.addresses.start) % _PIECE
        piece = range(start, min(start + _PIECE, mapping.addresses.stop))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        content = ctypes.string_at(start, len(piece))
        libc.mmap(*_as_arguments(piece), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, None)
        ctypes.memmove(start, content, len(piece))
        tell(mapping)

    _handlers.append(handler := _Handler(on_fault))
    action = struct.pack("P128xi12x", ctypes.cast(handler, ctypes.c_void_p).value, _SA_SIGINFO)
    failed = libc.sigaction(signal.SIGSEGV, action, None)
    if failed or any(libc.mprotect(*_as_arguments(x.addresses), mmap.PROT_READ) for x in mappings):
        raise OSError(ctypes.get_errno(), "shared memory cannot be made private")


def _as_arguments(addresses: range) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
