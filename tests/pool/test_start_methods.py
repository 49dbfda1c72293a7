"""The four ways in which workers come to be."""

import multiprocessing
import os
import random
import signal
import subprocess
import textwrap

import gymnasium
import numpy as np
import psutil
import pytest

import envloom
from envloom.shared import system
from tests.support import alive, cli_command, run_python, wait_until
from tests.support.acting import Acting

METHODS = ("template", "spawn", "fork", "inline")


def test_all_give_the_same_rows_and_those_with_workers_recover():
    def play(method):
        def draw(env, action):
            return np.random.random() + random.random() + env.np_random.random()

        with envloom.make(lambda: Acting(draw), 3, seed=1, num_workers=2, start_method=method) as p:
            p.reset()
            rows = [p.step([0] * 3).obs.tolist()]
            if method != "inline" and system.FORKS_SIBLINGS:  # a standby has the global generators
                os.kill(p.worker_pids[0], signal.SIGKILL)
            return rows + [p.step([0] * 3).obs.tolist() for _ in range(2)]

    np.random.seed(5)
    first, *others = map(play, METHODS)
    assert others == [first] * 3
    assert np.random.random() == np.random.RandomState(5).random()  # the learner's own


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_without_a_standby_is_replaced(method):
    with envloom.make("CartPole-v1", 2, num_workers=1, start_method=method, standby=False) as pool:
        pool.reset()
        os.kill(pid := pool.worker_pids[0], signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        assert pool.step([0, 1]).valid.all() and pool.stats()["restored"] == 2


def test_a_spawned_worker_tells_why_it_cannot_load_the_env():
    with pytest.raises(envloom.EnvloomError, match="unknown env id 'Nothing-v0'"):
        envloom.make("Nothing-v0", 1, start_method="spawn")


def test_threads_that_start_at_import_keep_working(tmp_path, monkeypatch):
    source = """
        import concurrent.futures
        from tests.support.acting import Acting
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        POOL.submit(int).result()
        def build():
            return Acting(lambda env, action: POOL.submit(abs, -7).result())
    """
    (tmp_path / "pooled.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with envloom.make("pooled:build", 2, num_workers=2, step_timeout=10) as pool:
        pool.reset()
        assert pool.step([0, 0]).obs.tolist() == [[7], [7]]


def test_threads_that_prepare_for_a_fork_do_not_cost_the_template(tmp_path, monkeypatch):
    source = """
        import os, threading, time
        from tests.support.acting import Acting
        IMPORTER, stop = os.getpid(), threading.Event()
        (thread := threading.Thread(target=stop.wait)).start()
        def prepare():
            stop.set()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(0.001)
        os.register_at_fork(before=prepare)
        def build():
            return Acting(lambda env, action: IMPORTER == os.getppid())
    """
    (tmp_path / "prepared.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with envloom.make("prepared:build", 1) as pool:
        pool.reset()
        assert pool.step([0]).obs.tolist() == [[1]]


def test_forked_envs_inherit_queues_and_shared_memory():
    queue, shared = multiprocessing.Queue(), multiprocessing.Value("d", 0.0)
    queue.put("the learner's")  # so that its feeder thread is running at the fork

    def act(env, action):
        queue.put("an env's")
        return shared.value

    with envloom.make(lambda: Acting(act), 1, start_method="fork") as pool:
        pool.reset()
        shared.value = 5
        assert pool.step([0]).obs.tolist() == [[5]]
    assert [queue.get(timeout=10) for _ in range(2)] == ["the learner's", "an env's"]
    queue.close()
    queue.join_thread()


def test_a_fork_leaves_the_learners_exit_to_the_learner():
    result = run_python("""
        import atexit, multiprocessing, os, tempfile, time, envloom
        atexit.register(print, "handler")
        folder = tempfile.TemporaryDirectory()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
        child.start()
        print("buffered")
        envloom.make("CartPole-v1", 2, start_method="fork").close()
        print(os.path.isdir(folder.name), child.is_alive())
    """)  # noqa: E501
    assert (result.stdout, result.stderr) == ("buffered\nTrue True\nhandler\n", "")


def test_a_crash_under_fork_shows_none_of_the_learners_frames():
    def crash(env, action):
        os.kill(os.getpid(), signal.SIGSEGV)

    with envloom.make(lambda: Acting(crash), 1, start_method="fork") as pool:
        pool.reset()
        assert pool.step([0]).engine_status[0] == envloom.Status.CRASH
        text = pool.panics()[0].traceback
    assert "in crash" in text and "in test_" not in text


def test_inline_contains_a_fault_and_its_report_replays():
    children = psutil.Process().children()
    with envloom.make(lambda: Acting(lambda env, x: 1 // int(x)), 2, start_method="inline") as pool:
        pool.reset()
        assert pool.step([1, 0]).valid.tolist() == [True, False]
        assert psutil.Process().children() == children
        (panic,) = pool.panics()
    assert (panic.env_id, panic.code) == (1, envloom.Status.PANIC)
    replay = subprocess.run(
        cli_command("replay", panic.report_path), capture_output=True, text=True
    )
    assert replay.returncode == 0 and "ZeroDivisionError" in replay.stdout


def test_a_breakpoint_stops_in_the_env():
    script = """
        import bdb, envloom
        from tests.support.acting import Acting
        def act(env, action):
            found = [1]
            breakpoint()
            return found[0]
        with envloom.make(lambda: Acting(act), 1, start_method="inline") as pool:
            pool.reset()
            print("obs", pool.step([1]).obs)
            try:
                pool.step([0])
            except (bdb.BdbQuit, SystemExit):
                print("quit with", len(pool.panics()), "panics")
    """
    typed = "p 'action', int(action)\n!found[0] = 42\ncontinue\nquit\ny\n"
    shown = run_python(script, input=typed, env=os.environ | {"PYTHONBREAKPOINT": ""}).stdout
    assert "('action', 1)" in shown and "obs [[42.]]" in shown and "quit with 0 panics" in shown


def test_inline_finishes_its_step_after_one_ctrl_c_and_leaves_it_after_two():
    def act(env, action):
        for _ in range(action):
            signal.raise_signal(signal.SIGINT)
        return env.steps

    def build():
        return Acting(act, action_space=gymnasium.spaces.Discrete(3))

    with envloom.make(build, 1, start_method="inline") as pool:
        pool.reset()
        with pytest.raises(KeyboardInterrupt):
            pool.step([1])
        assert pool.step([0]).obs.tolist() == [[2]]
        with pytest.raises(KeyboardInterrupt):
            pool.step([2])
        with pytest.raises(envloom.ServerGone, match="cut short"):
            pool.step([0])
        assert not pool.panics()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_what_makes_no_sense_is_refused():
    with pytest.raises(ValueError, match="memory_limit is for worker processes"):
        envloom.make("CartPole-v1", 1, start_method="inline", memory_limit="1GB")
    with pytest.raises(ValueError, match="A cluster runs its envs elsewhere"):
        envloom.make_cluster("CartPole-v1", 1, start_method="fork")
    command = cli_command("serve", "CartPole-v1", "--start-method", "inline")
    served = subprocess.run(command, capture_output=True, text=True)
    assert served.returncode == 2 and "A served pool runs its envs elsewhere" in served.stderr


def test_a_fork_frees_nothing_that_the_learners_exit_handlers_hold():
    script = """
        import atexit, os, envloom
        class Handle:
            learner = os.getpid()
            def close(self): pass
            def __del__(self):
                if os.getpid() != self.learner:
                    os.abort()
        atexit.register(Handle().close)
        with envloom.make("CartPole-v1", 1, start_method="fork") as pool:
            print(pool.reset().obs.shape)
    """
    assert run_python(script).stdout.strip() == "(1, 4)"


@pytest.mark.filterwarnings("ignore:get_state and legacy")
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_inline_leaves_a_bit_generator_that_the_learner_has_put_in_place(kind):
    usual = np.random.get_bit_generator()
    envloom.make("CartPole-v1", 2, start_method="inline").close()
    try:
        np.random.set_bit_generator(kind(5))
        with envloom.make("CartPole-v1", 2, seed=0, start_method="inline") as pool:
            pool.reset()
        assert np.random.random() == np.random.RandomState(kind(5)).random()
    finally:
        np.random.set_bit_generator(usual)
