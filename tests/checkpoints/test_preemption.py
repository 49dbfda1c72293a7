"""SIGTERM to every process of a job, and SIGKILL in the midst of a save."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import envloom
from envloom.shared.saving.checkpoint import Checkpoint
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on
from tests.recovery.disturbing import assert_same_rows, make
from tests.support import ROOT, alive, cli_command, descendants, run_cli, serving, wait_until

ENV = "tests.checkpoints.envs:logging_walk"
LEARNER = """
    import signal, sys, envloom
    folder, method = sys.argv[1:]
    pool = envloom.make(
        {env!r}, 4, env_kwargs={{"folder": folder}}, num_workers=2, seed=0, start_method=method,
        state_by="capture" if method == "inline" else "auto",
    )

    def save(*_):
        pool.save(folder + "/envs")
        print("saved", flush=True)

    signal.signal(signal.SIGTERM, save)
    steps = 0
    pool.reset()
    print("ready", flush=True)
    while not __import__("os").path.exists(folder + "/enough"):
        steps += 1
        assert pool.step([1] * 4).episode_length.tolist() == [(steps - 1) % 9 + 1] * 4
    assert not pool.panics()
"""


def terminate_all(pid):
    pids = [*descendants(pid), pid]
    for each in pids:
        with contextlib.suppress(ProcessLookupError):  # a standby that was just replaced
            os.kill(each, signal.SIGTERM)
    return pids


def all_closed(folder, count):
    return [x.read_text().endswith("closed\n") for x in folder.glob("*.log")] == [True] * count


def twin(folder, num_envs=4):
    options = {"env_kwargs": {"folder": folder}, "start_method": "inline", "state_by": "capture"}
    return make(envs.logging_walk, num_envs, **options)


@pytest.mark.parametrize("method", ["template", "inline"])
def test_a_learners_own_handler_saves_in_the_midst_of_a_step(method, tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(LEARNER.format(env=ENV)), tmp_path, method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as learner:
        try:
            assert learner.stdout.readline() == "ready\n"
            for _ in range(8):
                pids = terminate_all(learner.pid)
                assert learner.stdout.readline() == "saved\n"
            (tmp_path / "enough").touch()
            assert learner.wait(60) == 0
        finally:
            learner.kill()
    wait_until(lambda: not any(map(alive, pids)))
    assert all_closed(tmp_path, 4)
    with twin(tmp_path) as pool, twin(tmp_path) as plain:
        loaded, batch = pool.load(tmp_path / "envs"), plain.reset()
        while (batch.episode_index[0], batch.decision_id[0]) < (
            loaded.episode_index[0],
            loaded.decision_id[0],
        ):
            batch = plain.step([1] * 4)
        assert_same_rows(play_on(pool, loaded, 12)[0], play_on(plain, batch, 12)[0])


def test_a_served_pool_saves_at_an_interval_and_on_sigterm_and_resumes(tmp_path):
    path, kwargs = tmp_path / "envs", json.dumps({"folder": str(tmp_path)})
    flags = ["--num-envs", 4, "--env-kwargs", kwargs, "--checkpoint", path, "--seed"]
    with (
        serving(ENV, *flags, 0, "--num-workers", 2, "--checkpoint-every", 0.05) as server,
        envloom.connect("test") as pool,
    ):
        pool.reset()
        steps = 0
        while not path.exists():
            pool.step([1] * 4)
            steps += 1
        batch = pool.step([1] * 4).copy()
        terminate_all(server.pid)
        assert server.wait(60) == 0 and all_closed(tmp_path, 4)
    with serving(ENV, *flags, 7, "--num-workers", 3), envloom.connect("test") as pool:
        resumed = pool.reset(env_ids=[])
        assert np.array_equal(resumed.obs, batch.obs)
        with twin(tmp_path) as plain:
            plain.reset()
            batch = plain.rollout(np.ones((steps + 1, 4), int), steps + 1).batch
            assert_same_rows(play_on(pool, resumed, 12)[0], play_on(plain, batch, 12)[0])
    refused = run_cli("serve", "CartPole-v1", "--num-envs", 4, "--checkpoint", path)
    assert refused.returncode == 2 and "env 0 does not fit" in refused.stderr


def test_run_saves_on_sigterm_and_resumes(tmp_path):
    path = tmp_path / "envs"
    flags = ["CartPole-v1", "--num-envs", 2, "--checkpoint", path]
    command = cli_command("run", *flags, "--seconds", 100, "--checkpoint-every", 0.2)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        try:
            wait_until(path.exists)
            path.unlink()
            terminate_all(run.pid)
            assert run.wait(60) == 0
        finally:
            run.kill()
    with make("CartPole-v1", start_method="inline") as pool:
        before = pool.load(path).copy()
        assert run_cli("run", *flags, "--steps", 100).returncode == 0
        assert (pool.load(path).episode_index > before.episode_index).all()


def test_a_kill_during_a_save_leaves_the_earlier_file_whole(tmp_path):
    path = tmp_path / "envs"
    code = """
        import os, signal, sys, envloom
        pool = envloom.make("CartPole-v1", 2, start_method="inline")
        pool.reset()
        sys.setprofile(lambda _, event, call: call is os.fsync and os.kill(os.getpid(), 9))
        pool.save(sys.argv[1])
    """
    with make("CartPole-v1", start_method="inline") as pool:
        pool.reset()
        pool.save(path)
        earlier = Checkpoint.read(path)
        killed = subprocess.run([sys.executable, "-c", textwrap.dedent(code), path])
        assert killed.returncode == -signal.SIGKILL and len(os.listdir(tmp_path)) == 2
        assert Checkpoint.read(path) == earlier
        pool.save(path)
        assert os.listdir(tmp_path) == ["envs"]


def test_sigterm_to_one_process_still_ends_it():
    with make("CartPole-v1") as pool:
        pool.reset()
        os.kill(pool.worker_pids[0], signal.SIGTERM)
        assert wait_until(pool.panics)[0].signal == signal.SIGTERM
        assert pool.step([0, 0]).valid.all()
        os.kill(pool.server_pid, signal.SIGTERM)
        wait_until(lambda: not alive(pool.server_pid))
