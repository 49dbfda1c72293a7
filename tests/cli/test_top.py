import contextlib
import json
import os
import pty
import signal
import subprocess
import threading
import time

import pytest
from rich.console import Console

import envloom
from envloom.cli.common.dashboard import dashboard, duration
from envloom.client.core.watcher import Watcher
from envloom.shared.protocol import endpoints
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel, readable
from envloom.shared.protocol.messages import GetStats, Hello
from tests.support import cli_command, serving, wait_until
from tests.support.watched import (
    CRASH,
    DAWDLE,
    ENV,
    NEW_BUG,
    PASS,
    RAISE,
    WAIT,
    WIN,
    frozen,
    invoke,
)


@pytest.fixture
def pool(tmp_path):
    kwargs = {"folder": str(tmp_path)}
    with envloom.make(ENV, 4, num_workers=2, env_kwargs=kwargs, fault_budget=None) as pool:
        pool.reset()
        yield pool


def name_of(pool):
    return pool.stats()["name"]


@contextlib.contextmanager
def stepping(pool, actions, think=0.0):
    finished = threading.Event()

    def learn():
        while not finished.wait(think):
            pool.step(actions)

    learner = threading.Thread(target=learn)
    learner.start()
    try:
        yield
    finally:
        finished.set()
        learner.join()


def view_of(*arguments):
    result = invoke("top", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_slow_env_is_named_and_the_envs_are_the_bottleneck(pool):
    with stepping(pool, [PASS, PASS, PASS, DAWDLE]):
        view = view_of()
    slowest = view["slowest_envs"][0]
    assert (view["bottleneck"], slowest["env_id"], slowest["worker"]) == ("envs", 3, 1)
    assert slowest["seconds_per_step"] > 0.02
    quick, slow = view["workers"]
    assert slow["load"] > quick["load"]
    assert slow["step_seconds"]["p50"] >= 0.05 > quick["step_seconds"]["p50"]
    assert 0 < view["steps_per_second"] <= 4 / 0.05 * 1.2
    assert [worker["pid"] for worker in view["workers"]] == pool.worker_pids
    assert quick["memory_bytes"] > 1 << 20


def test_a_learner_that_thinks_is_the_bottleneck(pool):
    with stepping(pool, [PASS] * 4, think=0.2):
        view = view_of()
    assert view["bottleneck"] == "learner" and view["steps_per_second"] > 0


def test_an_env_that_hangs_is_named_before_its_timeout(pool, tmp_path):
    pool.send([PASS, WAIT, PASS, PASS])
    wait_until((tmp_path / "waiting").exists)
    view = view_of("--interval", 0.5)
    (tmp_path / "go").touch()
    assert view["slowest_envs"][0] == {
        "env_id": 1, "worker": 0, "share": 1.0, "seconds_per_step": None,
    }  # fmt: skip
    assert view["env_share"] == 1


def test_recent_returns_leave_out_the_episodes_before(pool):
    with Watcher(name_of(pool), 60) as watcher:
        assert watcher.watch(0.01)["recent_return"] is None
        pool.step([RAISE, WIN, WIN, WIN])
        for _ in range(25):  # a hundred episodes
            pool.step([PASS] * 4)
            pool.step([WIN] * 4)
        view = watcher.watch(0.01)
    assert (view["recent_return"], view["recent_length"]) == pytest.approx((5, 2))
    assert view["mean_length"] < 2


def test_tasks_are_shown_with_their_returns():
    with envloom.make(["CartPole-v1", "MountainCar-v0"], pad=True, num_workers=1) as pool:
        pool.reset()
        pool.rollout(lambda batch, rng: [0, 0], 200)
        with Watcher(name_of(pool), 60) as watcher, Console(width=100).capture() as shown:
            shown._console.print(dashboard(watcher.watch(0.01), height=24))
    (line,) = [x for x in shown.get().splitlines() if x.startswith("MountainCar-v0")]
    assert line.split()[1:] == ["1", "1", "-200.00", "-200.00"]


def test_off_a_terminal_it_prints_one_view_with_panics_by_signature(pool):
    pool.step([RAISE, RAISE, CRASH, WIN])
    result = invoke("top", "--interval", 0.05)
    rows = {tuple(line.split()[:3]) for line in result.stdout.splitlines()}
    signatures = {panic.code.name: panic.signature for panic in pool.panics()}
    assert {("2", signatures["PANIC"], "PANIC"), ("1", signatures["CRASH"], "CRASH")} <= rows
    assert "3 contained, 1 worker restart," in result.stdout


def test_a_large_pool_fits_a_small_terminal(pool):
    for _ in range(10):
        pool.step([NEW_BUG] * 4)
    view = view_of("--interval", 0.05)
    view["workers"] = [{**view["workers"][0], "worker": k, "load": k / 64} for k in range(64)]
    env = {"env_id": 0, "worker": 0, "share": 0.1, "seconds_per_step": None}
    view["slowest_envs"] = [env] * 5
    console = Console(width=80)
    with console.capture() as capture:
        console.print(dashboard(view, [1.0, 2.0], height=24))
    lines = capture.get().splitlines()
    assert len(lines) <= 24 and "more workers" in capture.get() and "more signatures" in lines[-1]
    assert lines[7].split()[0] == "63"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0.0 us"), (0.00025, "250 us"), (0.0125, "12.5 ms"), (90, "1.5 min"), (604_800, "7.0 d")],
)
def test_durations_take_the_unit_that_suits(seconds, text):
    assert duration(seconds) == text


def test_it_needs_a_name_unless_there_is_one_server():
    assert "no server is running" in invoke("top").stderr
    with serving(ENV, "-n", 1, name="one"), serving(ENV, "-n", 1, name="two"):
        result = invoke("top")
        assert result.exit_code == 2 and "one, two" in result.stderr
        view = view_of("two", "--interval", 0.01)
    assert (view["name"], view["bottleneck"], view["steps_per_second"]) == ("two", None, 0)


@contextlib.contextmanager
def live_top():
    """The process, and a function that reads its terminal until some text has come."""
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "LINES": "40"}
    top = subprocess.Popen(cli_command("top", "--interval", 0.05), stdout=terminal, env=env)

    def read_until(text):
        shown, deadline = b"", time.monotonic() + 60
        while text.encode() not in shown:
            assert readable([screen], deadline - time.monotonic()), shown
            assert time.monotonic() < deadline, shown[-3000:]
            shown += os.read(screen, 1 << 16)
        return shown

    try:
        yield top, read_until
    finally:
        top.kill()
        top.wait()
        os.close(screen)
        os.close(terminal)


def test_the_live_view_follows_the_pool_and_ends_with_it(pool):
    with live_top() as (top, read_until):
        read_until("0 contained")
        pool.step([RAISE, PASS, PASS, PASS])
        shown = read_until("[/bold] after")
        assert b"\x1b]0;owned" not in shown and b"\\x1b]0;owned" in shown
        pool.close()
        read_until("the server was stopped")
        assert top.wait(30) == 0


def test_a_frozen_top_holds_up_nothing_and_ctrl_c_gives_the_screen_back(pool):
    with live_top() as (top, read_until):
        read_until("steps/s")
        with frozen(top.pid):
            assert pool.step([CRASH, PASS, PASS, PASS]).valid.tolist() == [False, True, True, True]
        top.send_signal(signal.SIGINT)
        read_until("\x1b[?1049l")
        assert top.wait(30) == 0


def test_a_watcher_that_never_reads_its_answers_does_not_block_recovery(pool):
    with contextlib.closing(Channel(endpoints.dial(name_of(pool)))) as watcher:
        watcher.socket.setblocking(False)
        watcher.send(Hello(PROTOCOL_VERSION))
        for _ in range(5000):  # far more answers than its socket holds
            watcher.send(GetStats())
        for action in (RAISE, CRASH, RAISE):  # each of these needs the coordinator
            watcher.flush()
            assert pool.step([action, PASS, PASS, PASS]).valid.tolist() == [False, True, True, True]
        assert watcher.sending and pool.stats()["panics"] == 3


def test_a_server_that_freezes_under_a_watcher_is_a_timeout(pool):
    watcher = Watcher(name_of(pool), 2)
    with frozen(pool.server_pid), watcher, pytest.raises(TimeoutError):
        watcher.watch(0.01)


def test_a_batched_shard_has_no_slowest_env():
    with envloom.make("CartPole-v1", 8, num_workers=1, batched=True) as pool:
        pool.reset()
        with stepping(pool, [0] * 8):
            view = view_of("--interval", 0.5)
    assert view["slowest_envs"] == [] and view["episodes"] > 0
