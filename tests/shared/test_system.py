import mmap
import os
import re
import signal
import socket
import subprocess
import time

import pytest

from envloom.shared import system
from envloom.shared.protocol.channel import readable
from tests.support import ROOT, wait_until

linux_only = pytest.mark.skipif(not system.LINUX, reason="the portable way has no such thing")


@linux_only
def test_usable_cores_honour_affinity():
    cores = system.allowed_cores()
    system.run_on(cores[-1:])
    try:
        assert (system.allowed_cores(), system.usable_cores()) == (cores[-1:], 1)
    finally:
        system.run_on(cores)


def test_a_child_is_listed_and_seen_to_stop_and_to_end():
    with subprocess.Popen(["cat", "-u"], stdin=subprocess.PIPE) as child:
        try:
            assert child.pid in system.own_children()
            assert system.parent_of(child.pid) == os.getpid()
            wait_until(lambda: system.title_of(child.pid) == "cat -u")
            assert system.start_time(child.pid) == pytest.approx(time.time(), abs=30)
            assert not system.is_stopped(child.pid)
            child.send_signal(signal.SIGSTOP)
            wait_until(lambda: system.is_stopped(child.pid))
            assert not system.has_ended(child.pid)
        finally:
            child.kill()
        wait_until(lambda: system.has_ended(child.pid))
        assert child.pid in system.own_children()
    assert (system.private_memory(child.pid), system.parent_of(child.pid)) == (0, None)


@linux_only
def test_a_watched_process_is_signalled_and_seen_to_end():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        death = system.watch_process(child.pid)
        assert readable([death], 0) == []
        system.signal_watched(death, signal.SIGKILL)
        assert readable([death], 30) == [death]
        os.close(death)


def test_private_memory_follows_what_is_touched():
    before = system.private_memory(os.getpid())
    block = mmap.mmap(-1, 64_000_000, mmap.MAP_PRIVATE)  # the heap may have as much free
    for offset in range(0, len(block), mmap.PAGESIZE):
        block[offset] = 1
    assert system.private_memory(os.getpid()) - before > 0.8 * len(block)


@linux_only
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
        assert not system.LINUX or os.fstat(file.fileno()).st_blocks * 512 >= 1 << 20


def test_no_other_module_makes_a_call_that_only_linux_has():
    linux = re.compile(
        r"/proc\b|\"/sys/|memfd|\.pidfd_|\.eventfd|prctl|prlimit|sched_[gs]et|SCHED_|epoll|pipe2|"
        r"SO_PEERCRED|posix_fallocate|CLOCK_BOOTTIME|SIGRT|os\.waitid|MSG_NOSIGNAL|O_TMPFILE"
    )
    folders = "client", "server", "shared", "envloom"
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    found = {path.parent for path in paths if linux.search(path.read_text())}
    assert found == {(ROOT / "shared/system").resolve()}
