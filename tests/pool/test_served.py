"""A served pool outlives its learners, and refuses what it cannot serve without coming to harm."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import envloom
from envloom.client.core import connection
from envloom.shared.protocol import endpoints
from envloom.shared.protocol.channel import MAX_REQUEST, PROTOCOL_VERSION, Channel, pack
from envloom.shared.protocol.messages import Welcome
from tests.support import ROOT, alive, descendants, run_cli, serving, wait_until
from tests.support.probes import Counter

COUNTERS = ("tests.support.probes:Counter", "-n", 3, "-w", 2, "--seed", 40)


def assert_serves():
    with envloom.connect("test") as pool:
        pool.reset()
        assert pool.step([4, 5, 6]).obs.tolist() == [[1, 4], [1, 5], [1, 6]]


def test_learners_take_turns_on_the_same_envs():
    with serving(*COUNTERS) as server:
        with envloom.connect("test") as pool:
            assert pool.reset().episode_seed.tolist() == [40, 41, 42]
            pool.step([0, 0, 0])
            workers = pool.worker_pids
            with pytest.raises(envloom.EnvloomError, match="leased to other learners"):
                envloom.connect("test")
        with envloom.connect("test", copy=True) as pool:
            assert (pool.server_pid, pool.worker_pids) == (server.pid, workers)
            with pytest.raises(envloom.EnvloomError, match=r"call reset\(\)"):
                pool.step([0, 0, 0])
            first = pool.reset()
            assert pool.get_attr("last_seed") == [None] * 3  # the seeded stream goes on
            for _ in range(3):
                pool.step([0, 0, 0])
            assert first.episode_index.tolist() == [1, 1, 1]
            assert pool.get_attr("lifetime_steps") == [4, 4, 4]


def test_the_next_learner_finds_a_consistent_pool_after_one_died_mid_step(tmp_path):
    code = (
        "import envloom; pool = envloom.connect('test'); pool.reset()\n"
        f"pool.set_attr('gate', {str(tmp_path)!r}, env_ids=[2]); pool.step([1, 1, 1])"
    )
    with serving(*COUNTERS), subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as first:
        try:
            wait_until(lambda: any(tmp_path.iterdir()))
        finally:
            first.kill()
        first.wait()
        (tmp_path / "open").touch()
        assert_serves()
        with envloom.connect("test") as pool:
            assert pool.get_attr("lifetime_steps") == [2, 2, 2]
            assert pool.panics() == []


def test_another_protocol_or_spec_hash_is_refused_with_both_values(monkeypatch):
    with envloom.make(Counter, 1) as private:
        ours = private.spec_hash
    with serving(*COUNTERS):
        with pytest.raises(envloom.SpecMismatch, match=f"expected spec_hash 12345 .* is {ours} "):
            envloom.connect("test", spec_hash=12345)
        with monkeypatch.context() as patch:
            patch.setattr(connection, "PROTOCOL_VERSION", 999)
            with pytest.raises(
                envloom.SpecMismatch, match=f"{PROTOCOL_VERSION} and the client 999"
            ):
                envloom.connect("test")
        with envloom.connect("test", spec_hash=ours) as pool:
            assert pool.reset().spec_hash.tolist() == [ours] * 3


def framed(value):
    body = value if isinstance(value, bytes) else pack(value)
    return len(body).to_bytes(4, "big") + body


def test_garbage_on_the_socket_is_answered_and_a_learner_does_not_notice():
    hello = {"type": "hello", "protocol": PROTOCOL_VERSION}
    rng = random.Random(0)
    garbage = {
        b"GET / HTTP/1.1\r\n\r\n": f"at most {MAX_REQUEST:,} bytes",
        (MAX_REQUEST + 1).to_bytes(4, "big"): f"but received {MAX_REQUEST + 1:,}",
        framed(b""): "expected a msgpack map",
        framed(b"\x91" * 5000): "expected a msgpack map",
        framed([1, 2]): "expected a msgpack map",
        framed({"type": 5}): "expected a msgpack map",
        framed({"type": "stop"}): "expected a hello but received 'stop'",
        framed({**hello, "spec_hash": "abc"}): "got `str` - at `$.spec_hash`",
        framed(hello) + framed({"type": "dance"}): "unknown request 'dance'",
        framed(hello) + framed({"type": "getpanics", "since": []}): "at `$.since`",
        **{framed(rng.randbytes(40)): "expected a msgpack map" for _ in range(20)},
    }
    with serving(*COUNTERS), envloom.connect("test") as pool, endpoints.dial("test") as halting:
        pool.reset()
        halting.sendall(framed(hello)[:-1])
        for steps, (data, message) in enumerate(garbage.items(), 1):
            channel = Channel(endpoints.dial("test"))
            channel.socket.sendall(data)
            while isinstance(answer := channel.receive(30), Welcome):
                for descriptor in answer.fds:
                    os.close(descriptor)
            channel.close()
            assert message in answer.message
            assert pool.step([0, 0, 0]).obs[:, 0].tolist() == [steps] * 3
        assert pool.stats()["restarts"] == 0


def test_a_name_in_use_is_refused_and_a_misspelt_one_is_suggested():
    with pytest.raises(envloom.ServerGone, match=r"no server is named 'test'\. Start one"):
        envloom.connect("test")
    with serving(*COUNTERS):
        second = run_cli("serve", "CartPole-v1", "--name", "test")
        assert "the name 'test' is in use" in second.stderr
        with pytest.raises(envloom.ServerGone, match="Did you mean 'test'"):
            envloom.connect("tset")
        assert_serves()
        assert second.returncode == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "two words"}, "name: expected up to 64 letters"),
        ({"name": ""}, "name: expected up to 64 letters"),
        ({"name": "test", "spec_hash": "12"}, "spec_hash: expected an integer"),
        ({"name": "test", "num_envs": 0}, "num_envs: expected an integer from 1"),
        ({"name": "test", "copy": "no"}, "copy: expected true or false"),
    ],
)
def test_a_wrong_argument_to_connect_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        envloom.connect(**arguments)


def test_killing_every_process_leaves_no_memory_behind_and_frees_the_name():
    with serving(*COUNTERS) as server:
        assert_serves()
        everyone = [server.pid, *descendants(server.pid)]
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in everyone).splitlines()
        segments = {line.split()[5] for line in maps if "/dev/shm/" in line}
        assert segments
        for number in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that none cleans up
            for pid in reversed(everyone):
                os.kill(pid, number)
        wait_until(lambda: not any(map(alive, everyone)))
    assert not any(map(os.path.exists, segments))
    with pytest.raises(envloom.ServerGone, match="stale socket"):
        envloom.connect("test")
    with serving(*COUNTERS):
        assert_serves()
