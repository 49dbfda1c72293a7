"""Whatever dies or stops, a step returns, none is lost, and no process is left."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import envloom
from envloom.client.pool import core_of
from envloom.shared.memory.control import MARKER, Stage, idle_after
from tests.pool.test_interrupts import interrupt_at
from tests.recovery.disturbing import (
    BOTH_PATHS,
    assert_same_rows,
    kill,
    kill_worker,
    losses,
    make,
    play,
    standby_of,
    worker_stats,
)
from tests.recovery.envs import (
    CRASH,
    HANG,
    PLAY,
    Fragile,
    Relapsing,
    Unresettable,
    UnresettableWalk,
    Unsaveable,
    WithDaemon,
)
from tests.recovery.stacks import Counting
from tests.recovery.touching import Stalling
from tests.server.capture.stacks import cartpole
from tests.support import ROOT, alive, descendants, wait_until
from tests.support.fault_envs import Gated, act, is_waiting, undisturbed

KILL, STOP = signal.SIGKILL, signal.SIGSTOP


def template_of(pool):
    children = psutil.Process(pool.stats()["pid"]).children()
    return next(x.pid for x in children if "template" in " ".join(x.cmdline()))


def assert_all_end(pids):
    wait_until(lambda: not any(map(alive, pids)), 10, "the end of every process")


@pytest.fixture(scope="module")
def balanced():
    with make(cartpole) as pool:
        return list(play(pool, 60))


@pytest.mark.parametrize(
    "signals",
    [
        {"standby": KILL, "worker": KILL},
        {"standby": STOP, "worker": KILL},
        {"template": KILL},
        {"template": STOP, "worker": KILL},
        {"template": STOP, "standby": STOP, "worker": STOP},
        {"standby": STOP, "template": KILL},
        {"template": KILL, "standby": KILL, "worker": KILL},
    ],
    ids=lambda signals: "+".join(f"{x.name[3:].lower()}-{who}" for who, x in signals.items()),
)
def test_stepping_goes_on_exactly_and_close_leaves_nothing(signals, balanced):
    seen = set()

    def disturb(step):
        if step in (5, 40):
            pids = {"standby": standby_of(pool), "worker": pool.worker_pids[0]}
            pids["template"] = template_of(pool)
            seen.update(descendants(pool.stats()["pid"]))
            for who, number in signals.items():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[who], number)

    with make(cartpole, step_timeout=0.3) as pool:
        assert_same_rows(play(pool, 60, disturb), balanced)
        assert losses(pool) == (0, 0)
        seen.update(descendants(pool.stats()["pid"]))
    assert_all_end(seen)


@pytest.mark.parametrize(
    ("action", "status"), [(HANG, envloom.Status.TIMEOUT), (CRASH, envloom.Status.CRASH)]
)
def test_a_step_that_the_templates_death_cut_short_then_has_its_own_fault(action, status, tmp_path):
    with make([Fragile, lambda: Stalling(tmp_path / "log")], step_timeout=0.4) as pool:
        pool.reset()
        for _ in range(2):
            pool.step([PLAY, PLAY])
        template = template_of(pool)
        pool.send([PLAY, action])
        wait_until((tmp_path / "log").read_text)
        kill(template)
        assert pool.recv().engine_status.tolist() == [envloom.Status.OK, status]
        assert losses(pool) == (0, 0)


@pytest.mark.parametrize("how", ["crash", "hang"])
def test_a_kill_between_two_resets_that_fail_costs_the_wrappers_no_step(how):
    wrappers = ["gymnasium.wrappers:RecordEpisodeStatistics"]
    with make(lambda: Relapsing(how), 1, wrappers=wrappers, reset_timeout=0.4) as pool:
        pool.reset()
        words, (worker,) = core_of(pool).transport.control.progress[0], pool.worker_pids
        standby_of(pool)
        os.kill(pool.server_pid, STOP)  # so that the worker waits to hear of the first fault
        try:
            pool.send([0])
            wait_until(lambda: words[MARKER] == idle_after(Stage.RESET.mark(0)))
            wait_until(lambda: psutil.Process(worker).status() == psutil.STATUS_SLEEPING)
            kill(worker)
        finally:
            os.kill(pool.server_pid, signal.SIGCONT)
        batch = pool.recv()
        assert (batch.valid[0], batch.episode_index[0], losses(pool)) == (True, 3, (0, 0))
        assert pool.get_attr("episode_count") == [1]


def test_a_killed_standby_is_replaced_while_the_pool_is_idle():
    with make(cartpole) as pool:
        pool.reset()
        kill(first := standby_of(pool))
        second = wait_until(lambda: (x := worker_stats(pool)["standby_pid"]) != first and x)
        kill_worker(pool)
        pool.step([0, 0])
        assert pool.worker_pids == [second]


def test_a_standby_that_is_killed_in_its_takeover_has_one_of_its_own(tmp_path):
    gate = tmp_path / "gate"
    with make(Gated, env_kwargs={"gate": gate}, repeatable=True) as pool:
        seed = pool.reset().episode_seed[0]
        for _ in range(3):
            pool.step(act(pool))
        gate.touch()
        for _ in range(3):
            heir = worker_stats(pool)["standby_pid"]
            kill(pool.worker_pids[0])
            wait_until(lambda heir=heir: is_waiting(gate, heir))
        gate.unlink()
        assert pool.step(act(pool)).obs[0].tolist() == undisturbed(seed, 4).tolist()
        assert (pool.worker_pids, losses(pool)) == ([heir], (0, 0))


@pytest.mark.parametrize("budget", [2, None])
@pytest.mark.parametrize("how", ["raise", "crash"])
@pytest.mark.parametrize("batched", [False, True], ids=["single", "batched"])
def test_a_reset_that_always_fails_does_not_hold_up_the_step(batched, how, budget, tmp_path):
    kwargs = {"fuse": tmp_path / "fuse", "how": how}
    env = Unresettable if batched else UnresettableWalk
    with make(env, 1, batched=batched, env_kwargs=kwargs, fault_budget=budget) as pool:
        pool.reset()
        with pytest.raises(envloom.FaultBudgetError) if budget else contextlib.nullcontext():
            for _ in range(2):  # a vector env resets in the step after
                assert not pool.step([0]).valid[0]
        kwargs["fuse"].unlink()
        assert pool.reset().obs.any()


@BOTH_PATHS
def test_large_calls_and_replies_come_through_a_death(standby):
    large = os.urandom(3 << 20)
    with make(Fragile, standby=standby, step_timeout=5) as pool:
        pool.reset()
        pool.set_attr("goals", large)
        for _ in range(3):
            assert pool.call("echo", large) == [large] * 2
            kill_worker(pool)
            assert not pool.step([0, 0]).engine_status.any()
        assert pool.get_attr("goals") == [large] * 2


def test_ctrl_c_at_any_line_of_send_loses_no_step():
    returned = np.zeros(3, int)
    with make(Counting, 3, num_workers=3, batch_size=1) as pool:
        pool.reset()
        for line in itertools.count():
            interrupted = interrupt_at(line, lambda: pool.send([0, 0], [0, 2]))
            with pytest.raises(RuntimeError, match="nothing is stepping"):
                while True:
                    returned[pool.recv(30).env_id] += 1
            assert pool.get_attr("total") == returned.tolist() == [returned[0], 0, returned[0]]
            if not interrupted:
                break
    assert line > 10


def test_a_live_envs_daemon_outlives_another_worker():
    with make(WithDaemon, num_workers=2) as pool:
        pool.reset()
        orphan, daemon = pool.get_attr("daemon")
        kill_worker(pool)
        pool.step([0, 0])
        assert_all_end([orphan])
        assert alive(daemon)
    assert_all_end([daemon])


@BOTH_PATHS
@pytest.mark.parametrize("how", ["crash", "hang"])
def test_a_capture_that_crashes_or_hangs_is_not_tried_again(how, standby):
    with make(Unsaveable, env_kwargs={"how": how}, standby=standby, reset_timeout=0.3) as pool:
        pool.reset()
        for _ in range(10):
            assert not pool.step([0, 0]).engine_status.any()
        assert pool.stats()["restarts"] == 2
        assert {panic.stage for panic in pool.panics()} == {"capture"}


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize("victim", ["learner", "coordinator"])
def test_nothing_outlives_a_killed_learner_or_coordinator(victim, stopped):
    code = """if True:
        import sys
        from tests.recovery.disturbing import *
        pool = make("CartPole-v1")
        pool.reset(), kill_worker(pool), pool.step([0, 0])
        print(pool.stats()["pid"], standby_of(pool), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as learner:
        coordinator, standby = map(int, learner.stdout.readline().split())
        pids = [coordinator, *descendants(coordinator)]
        assert standby in pids
        if stopped:
            os.kill(standby, STOP)
        kill(learner.pid if victim == "learner" else coordinator)
        try:
            assert_all_end(pids)
        finally:
            kill(*filter(alive, [standby]))
