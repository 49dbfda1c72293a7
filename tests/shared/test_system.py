import mmap
import os
import signal
import socket
import subprocess

import pytest

from envloom.shared import system
from envloom.shared.protocol.channel import readable
from tests.support import wait_until


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, 1 << 20),
        ({"cpu.max": "max 100000\n"}, 1 << 20),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1 << 20),
    ],
)
def test_usable_cores_honour_a_cgroup_quota(files, quota, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert system.usable_cores(tmp_path) == min(quota, len(os.sched_getaffinity(0)))


def test_usable_cores_honour_affinity():
    cores = system.allowed_cores()
    system.run_on(cores[-1:])
    try:
        assert (system.allowed_cores(), system.usable_cores()) == (cores[-1:], 1)
    finally:
        system.run_on(cores)


def test_a_child_is_listed_and_seen_to_stop_and_to_end():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        death = system.watch_process(child.pid)
        try:
            assert child.pid in system.own_children()
            assert not system.is_stopped(child.pid)
            child.send_signal(signal.SIGSTOP)
            wait_until(lambda: system.is_stopped(child.pid))
            assert readable([death], 0) == []
        finally:
            child.kill()
        assert readable([death], 30) == [death]
        os.close(death)
    assert system.private_memory(child.pid) == 0


def test_private_memory_follows_what_is_touched():
    before = system.private_memory(os.getpid())
    block = mmap.mmap(-1, 64_000_000, mmap.MAP_PRIVATE)  # the heap may have as much free
    for offset in range(0, len(block), mmap.PAGESIZE):
        block[offset] = 1
    assert system.private_memory(os.getpid()) - before > 0.8 * len(block)


def test_the_peer_of_a_socket_is_known():
    one, other = socket.socketpair()
    with one, other:
        assert system.peer_of(one) == (os.getpid(), os.geteuid())


def test_a_scratch_file_is_private_nameless_and_sparse_until_reserved():
    with open(system.scratch_file("test"), "wb") as file:
        file.truncate(1 << 40)
        found = os.fstat(file.fileno())
        assert (found.st_mode & 0o777, found.st_nlink, found.st_blocks) == (0o600, 0, 0)
        system.reserve(file.fileno(), 1 << 20)
        assert os.fstat(file.fileno()).st_blocks * 512 >= 1 << 20
