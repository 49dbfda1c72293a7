"""The files that a worker's envs hold."""

import fcntl
import os
import socket
import stat
from typing import NamedTuple

from envloom.server.instances.muting import is_log
from envloom.shared import system

_HARMLESS = (os.devnull, "/dev/urandom", "/dev/random", "/dev/zero")
_NETLINK, _NETLINK_KOBJECT_UEVENT = 16, 15


class OpenFiles(NamedTuple):
    """The descriptors that a worker's envs hold at one moment, by how to go back to it."""

    offsets: dict[int, int]  # of readers
    ends: dict[int, int]  # of logs
    obstacle: str | None  # what no copy of the process could go on with


def open_files(ours: set[int], inherited: set[int]) -> OpenFiles:
    """``inherited`` descriptors are other processes' too, so their offsets are left alone."""
    found, obstacle = OpenFiles({}, {}, None), None
    for descriptor in system.open_descriptors() - ours - inherited:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        is_file, name = stat.S_ISREG(status.st_mode), system.descriptor_name(descriptor)
        if is_file and system.is_scratch_file(descriptor):
            continue
        if is_log(descriptor):
            if is_file:
                found.ends[descriptor] = status.st_size
        elif is_file and flags & os.O_ACCMODE:
            obstacle = f"a file that is read and written ({name})"
        elif is_file:
            found.offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        elif stat.S_ISSOCK(status.st_mode) and _watches_for_devices(descriptor):
            continue
        elif not stat.S_ISDIR(status.st_mode) and name not in _HARMLESS:
            obstacle = f"a {'device' if name.startswith('/dev/') else 'connection'} ({name})"
    return found._replace(obstacle=obstacle)


def _watches_for_devices(descriptor: int) -> bool:
    """``pygame.init()`` opens such sockets, to hear of a keyboard or joystick being plugged in."""
    blocks, watcher = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
    try:
        return (watcher.family, watcher.proto) == (_NETLINK, _NETLINK_KOBJECT_UEVENT)
    finally:
        os.set_blocking(watcher.detach(), blocks)  # a default timeout would have changed it


def rewind(files: OpenFiles) -> None:
    """A fork shares its offsets. Set back, a reader goes on rightly."""
    for descriptor, offset in files.offsets.items():
        os.lseek(descriptor, offset, os.SEEK_SET)
