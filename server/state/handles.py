"""Tells the numbers and strings that name something of this process, and so of no other."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import socket
import stat
from typing import Any

from envloom.server.state.loader import read_memory
from envloom.shared import system

HIGH = 1 << 32  # a count seldom gets here, and then is seldom a mapped address
_LOW, _END = 1 << 20, 1 << 47
_POINTER = re.compile(r"handle|ptr|pointer|addr|ctx|context", re.IGNORECASE)
_ENDPOINT = re.compile(r"/|:\d{4,5}$")
_WIDTH = 64


def is_address(value: Any) -> bool:
    """Whether it is an aligned int that points into this process's memory, and no round number."""
    if type(value) is not int or not _LOW < value < _END or value % 8:
        return False
    if value < HIGH and not (value % 1000 and value & (value - 1)):
        return False
    return bool(read_memory(value, 1))


def addresses_in(value: Any) -> list[int]:
    return [x for x in _items(value) if is_address(x)]


def is_surely_address(name: Any, address: int) -> bool:
    """Some builds of Python have their heap so low that a count of steps can point into it."""
    return address >= HIGH or bool(_POINTER.search(str(name)))


def may_name_a_peer(value: Any, children: list[int]) -> bool:
    """Whether it is a child's pid, or could be a port or a path."""
    return any(
        (type(x) is int and (x in children or 1024 <= x < 1 << 16))
        or (type(x) is str and _ENDPOINT.search(x))
        or isinstance(x, pathlib.PurePath)
        for x in _items(value)
    )


def holds_sockets() -> bool:
    """Those with an address. A worker's own links are unnamed pairs."""
    for descriptor in system.open_descriptors():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _is_named(descriptor):
                return True
    return False


def _is_named(descriptor: int) -> bool:
    blocks, held = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
    try:
        return bool(held.getsockname() or held.getpeername())
    finally:
        os.set_blocking(held.detach(), blocks)  # a default timeout would have changed it


def _items(value: Any) -> Any:
    if type(value) in (tuple, list, dict):
        return () if len(value) > _WIDTH else value.values() if type(value) is dict else value
    return (value,)
