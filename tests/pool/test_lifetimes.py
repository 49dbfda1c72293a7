"""However a learner starts and ends, its pool works and leaves nothing behind."""

import contextlib
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import gymnasium
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec

import envloom
from envloom.shared.system import usable_cores
from tests.support import ROOT, alive, descendants, probes, run_python, wait_until
from tests.support.probes import Counter

# Two seconds are promised. The rest is for a loaded machine.
GONE_SECONDS = 6

DEFINED_IN_MAIN = """
import gymnasium, envloom
print("top level", flush=True)

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(50)
    def __init__(self, start=1):
        self.start = start
    def reset(self, *, seed=None, options=None):
        return self.start, {}
    def step(self, action):
        return action, 0.0, False, False, {"note": Note()}

class Note:
    text = "noted"

def starting_at(start):
    def closure():
        return Mine(start)
    return closure

with envloom.make([Mine, lambda: Mine(2), starting_at(3)], num_workers=2) as pool:
    print(pool.reset().obs.tolist(), pool.step([0, 0, 0]).infos[2]["note"].text)
"""


@contextlib.contextmanager
def learner(code):
    """A learner in a session of its own, as a shell's job is."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_all_end(pids):
    wait_until(lambda: not any(map(alive, pids)), GONE_SECONDS, "the end of the server")


@pytest.mark.parametrize("how", ["script", "-c", "stdin"])
def test_definitions_in_an_unguarded_main_work_and_it_runs_once(how, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(DEFINED_IN_MAIN)
    arguments = {"script": [script], "-c": ["-c", DEFINED_IN_MAIN], "stdin": []}[how]
    done = subprocess.run(
        [sys.executable, *arguments], input=DEFINED_IN_MAIN, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("top level\n[1, 2, 3] noted\n", "")


@pytest.mark.parametrize("env", ["Mine-v0", "__main__:Mine"])
def test_a_string_may_name_a_definition_in_main(env, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Mine", Counter, raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "Bonus", probes.PlusOne, raising=False)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", EnvSpec("Mine-v0", "__main__:Mine"))
    with envloom.make(env, 1, wrappers=["__main__:Bonus"]) as pool:
        pool.reset()
        assert pool.step([4]).rewards.tolist() == [5]


@pytest.mark.parametrize(
    "habit",
    [
        pytest.param("socket.setdefaulttimeout(0.01)", id="socket timeout"),
        pytest.param("os.closerange(0, 3)", id="closed descriptors"),
        pytest.param("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])", id="blocked"),
        pytest.param("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", id="children ignored"),
    ],
)
def test_a_pool_works_whatever_the_learner_did_to_its_process(habit):
    done = run_python(
        f"""
        import os, signal, socket, envloom
        report = os.dup(1)
        {habit}
        with envloom.make("tests.support.probes:Chatty", 1) as pool:
            pool.reset()
            os.kill(pool.worker_pids[0], signal.SIGKILL)
            pool.send([7])
            result = pool.recv(20).obs.tolist(), pool.stats()["restarts"]
            os.write(report, repr(result).encode())
        """,
        cwd=ROOT,
    )
    assert "([[1, 7]], 1)" in done.stdout, done.stderr


def test_workers_find_an_id_that_the_learner_registered(monkeypatch):
    spec = EnvSpec("Mine-v0", lambda: Counter(label="mine"), max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    with envloom.make("Mine-v0", 2) as pool:
        pool.reset()
        assert pool.step([0, 0]).truncated.all()
        assert pool.get_attr("label") == ["mine", "mine"]


@pytest.mark.parametrize(("name", "label"), [("Added-v0", "by id"), ("build", "from the folder")])
def test_workers_have_the_path_and_folder_of_the_learner(name, label, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "label.txt").write_text("from the folder")
    (tmp_path / "code" / "added_later.py").write_text(
        "import gymnasium, pathlib\n"
        "from tests.support.probes import Counter\n"
        "gymnasium.register('Added-v0', Counter, kwargs={'label': 'by id'})\n"
        "def build(): return Counter(label=pathlib.Path('label.txt').read_text())\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    with envloom.make(f"added_later:{name}", 1) as pool:
        assert pool.get_attr("label") == [label]
    assert "added_later" not in sys.modules


def test_a_pool_outlives_the_thread_that_made_it_in_a_learner_that_uses_torch():
    torch = pytest.importorskip("torch")
    assert (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0] == 300
    made = []
    thread = threading.Thread(target=lambda: made.append(envloom.make(Counter, 2)))
    thread.start()
    thread.join()
    wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    with made[0] as pool:
        pool.reset()
        assert pool.step(torch.tensor([4, 5])).rewards.tolist() == [4, 5]
        assert pool.stats()["restarts"] == 0


def test_each_env_is_built_once_and_only_in_its_worker(tmp_path):
    options = {"num_workers": 3, "env_kwargs": {"folder": tmp_path}}
    with envloom.make(probes.OnePerProcess, 3, **options) as pool:
        pool.reset()
        pool.step([0, 0, 0])
        assert sorted(int(path.name) for path in tmp_path.iterdir()) == sorted(pool.worker_pids)


def test_the_children_of_an_env_end_with_the_pool():
    with envloom.make(probes.Parent, 2) as pool:
        children = [pid for pids in pool.get_attr("child_pids") for pid in pids]
        everyone = [pool.server_pid, *descendants(pool.server_pid)]
        assert len(children) == 4
        assert set(children) <= set(everyone)
    assert not any(map(alive, everyone))


def test_what_an_env_prints_is_shown(capfd):
    with envloom.make(probes.Chatty, 1) as pool:
        pool.reset()
        assert pool.step([7]).obs.tolist() == [[1, 7]]
        assert pool.stats()["env_steps"] == 1
        out, err = capfd.readouterr()
    assert "printed by the env\n" in out
    assert "written to descriptor 1\n" in out
    assert err == "complained by the env\n"


@pytest.mark.parametrize(("envs", "workers"), [(7, 3), (2, 5), (2 * usable_cores() + 1,) * 2])
def test_any_count_of_workers_serves_any_count_of_envs(envs, workers):
    labels = [{"label": i} for i in range(envs)]
    with envloom.make(Counter, envs, num_workers=workers, env_kwargs=labels) as pool:
        pool.reset()
        batch = pool.step([i % 100 for i in range(envs)])
        assert batch.obs.tolist() == [[1, i % 100] for i in range(envs)]
        assert batch.env_id.tolist() == pool.get_attr("label") == list(range(envs))
        assert len(set(pool.worker_pids)) == min(envs, workers)


@pytest.mark.parametrize("then", ["print(pool.step([3, 4]).obs.tolist())", "pass"])
def test_ctrl_c_in_a_step_reaches_the_learner_alone(then, tmp_path):
    code = f"""
        import signal, envloom
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with envloom.make("tests.support.probes:Counter", 2, num_workers=2) as pool:
            pool.reset()
            pool.set_attr("gate", {str(tmp_path)!r})
            try:
                pool.step([1, 2])
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            {then}
    """
    with learner(code) as process:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        server = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        (tmp_path / "open").touch()
        assert process.communicate(timeout=30) == (
            "" if then == "pass" else "[[2, 3], [2, 4]]\n",
            "",
        )
        assert process.returncode == 0
    assert not any(map(alive, server))


def test_ctrl_c_while_envs_are_built_ends_the_server(tmp_path):
    code = f"""
        import signal, envloom
        from tests.support.probes import wait_at
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            envloom.make(lambda: wait_at({str(tmp_path)!r}), 1)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
    """
    with learner(code) as process:
        wait_until(lambda: any(tmp_path.iterdir()))
        server = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        assert_all_end(server)
        assert process.communicate("\n", timeout=30) == ("", "")


@pytest.mark.parametrize(
    "ending", ["raise KeyError", "pass", "os._exit(0)", "os.kill(os.getpid(), 9)"]
)
def test_a_private_server_ends_with_its_learner(ending):
    code = f"""
        import os, envloom
        pool = envloom.make("tests.support.probes:Parent", 2, num_workers=2)
        pool.reset()
        print(flush=True)
        input()
        {ending}
    """
    with learner(code) as process:
        process.stdout.readline()
        server = descendants(process.pid)
        assert len(server) >= 7
        print(file=process.stdin, flush=True)
        assert_all_end(server)


def test_a_hung_worker_ends_with_a_killed_learner_whose_fork_lives_on(tmp_path):
    code = f"""
        import os, envloom
        pool = envloom.make("tests.support.probes:Counter", 1)
        pool.reset()
        pool.set_attr("gate", {str(tmp_path)!r})
        if fork := os.fork():
            print(pool.server_pid, fork, flush=True)
            pool.step([0])
        input()
    """
    with learner(code) as process:
        server, fork = map(int, process.stdout.readline().split())
        wait_until(lambda: any(tmp_path.iterdir()))
        everyone = [server, *descendants(server)]
        process.kill()
        assert_all_end(everyone)
        assert alive(fork)
        print(file=process.stdin, flush=True)
        wait_until(lambda: not alive(fork))


def test_a_fork_may_read_batches_and_exit_but_not_step():
    done = run_python("""
        import os, sys, envloom
        with envloom.make("CartPole-v1", 2) as pool:
            batch = pool.reset()
            if os.fork() == 0:
                print(batch.obs.shape)
                try:
                    pool.step([0, 0])
                except envloom.EnvloomError as error:
                    print(error)
                sys.exit()
            os.wait()
            print(pool.step([0, 0]).episode_length.tolist(), pool.stats()["env_steps"])
    """)
    shape, refusal, result = done.stdout.splitlines()
    assert (shape, result, done.stderr) == ("(2, 4)", "[1, 1] 2", "")
    assert "forked" in refusal


def test_a_pool_that_nobody_holds_is_closed():
    server = envloom.make(Counter, 1).server_pid
    gc.collect()
    assert not alive(server)


def test_a_killed_server_is_an_error_and_not_a_hang(tmp_path):
    with envloom.make(Counter, 2) as pool:
        batch = pool.reset()
        everyone = descendants(pool.server_pid)
        pool.set_attr("gate", tmp_path)
        pool.send([0, 0])
        os.kill(pool.server_pid, signal.SIGKILL)
        for call in (pool.recv, pool.reset, pool.stats, lambda: pool.get_attr("steps")):
            with pytest.raises(envloom.ServerGone, match="died"):
                call()
        assert not batch.obs.any()
        assert_all_end(everyone)


def test_close_returns_though_an_env_raises_or_hangs_in_its_own(tmp_path):
    kinds = [{"folder": tmp_path, "how": how} for how in ("raises", "well", "hangs")]
    pool = envloom.make(probes.Closing, 3, num_workers=1, env_kwargs=kinds, close_timeout=1)
    everyone = [pool.server_pid, *descendants(pool.server_pid)]
    pool.close()
    pool.close()
    assert {path.name for path in tmp_path.iterdir()} == {"raises", "well", "hangs"}
    assert not any(map(alive, everyone))


def test_pools_opened_and_closed_under_a_low_ulimit_leak_nothing():
    # The count of descriptors is exact, so a few rounds prove as much as a hundred.
    done = run_python("""
        import os, resource, warnings, psutil, envloom
        warnings.simplefilter("error")
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        me, kept, seen = psutil.Process(), [], set()
        for _ in range(4):
            with envloom.make("CartPole-v1", 4, num_workers=4) as pool:
                kept.append((pool, pool.reset().obs))
            seen.add((me.num_fds(), me.num_threads(), len(me.children())))
        print(len(seen), me.children(), os.listdir(os.environ["ENVLOOM_RUNTIME_DIR"]))
    """)
    assert (done.stdout, done.stderr) == ("1 [] []\n", "")


def test_arrays_outlive_their_pool_and_hold_none_of_its_memory():
    done = run_python(
        """
        import gc, envloom
        def mapped():
            return sum("/dev/shm" in line for line in open("/proc/self/maps"))
        pool = envloom.make("tests.client.keeping.screens:Screen", 2)
        pool.reset()
        batch = pool.step([7, 8])
        view, before = batch.obs[1:], mapped()
        pool.close()
        print(batch.infos[1]["shown"])
        del pool
        gc.collect()
        print((view == 8).all(), before > 0, mapped())
    """,
        cwd=ROOT,
    )
    assert (done.stdout, done.stderr) == ("8\nTrue True 0\n", "")


def test_a_docker_sized_dev_shm_runs_what_fits_and_refuses_the_rest():
    small_shm = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*small_shm, mount]).returncode:
        pytest.skip("this machine does not permit a mount namespace")
    code = """
        import os, envloom, gymnasium, numpy as np
        from tests.support.probes import Puppet
        frames = {"observation_space": gymnasium.spaces.Box(0, 255, (1000, 1100), np.uint8)}
        with envloom.make(Puppet, 8, env_kwargs=frames) as pool:
            try:
                envloom.make(Puppet, 8, env_kwargs=frames)
            except envloom.EnvloomError as error:
                print(error)
            pool.reset()
            pool.set_attr("info", {"large": bytes(5_000_000)})
            pool.set_attr("ends", True)
            for _ in range(3):
                batch = pool.step([0] * 8)
            print(len(batch.final_infos[7]["large"]), pool.panics(), os.listdir("/dev/shm"))
    """
    command = [*small_shm, f'{mount} && exec "$0" -c "$1"', sys.executable, textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stderr == ""
    refusal, result = done.stdout.splitlines()
    found = re.search(r"needs ([\d,]+) bytes of /dev/shm and ([\d,]+) are free", refusal)
    needed, free = (int(number.replace(",", "")) for number in found.groups())
    assert free < 32_000_000 < needed
    assert "--shm-size=" in refusal
    assert result == "5000000 [] []"


def test_two_pools_in_one_process_are_independent():
    with envloom.make(Counter, 2) as training:
        training.reset()
        training.send([1, 2])
        with envloom.make(Counter, 1) as evaluation:
            evaluation.reset()
            assert evaluation.step([9]).obs.tolist() == [[1, 9]]
        assert training.recv().obs.tolist() == [[1, 1], [1, 2]]


def test_an_idle_pool_sleeps():
    with envloom.make(Counter, 2, num_workers=2) as pool:
        pool.reset()
        for _ in range(100):
            pool.step([0, 0])
        for worker in map(psutil.Process, pool.worker_pids):
            wait_until(lambda worker=worker: worker.status() == psutil.STATUS_SLEEPING, 5)
