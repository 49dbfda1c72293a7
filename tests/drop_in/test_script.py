"""Envs that are defined in the learner's script."""

import base64
import multiprocessing
import subprocess
import sys
import textwrap

import gymnasium
import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from envloom.shared.faults.reports import read_report
from tests.drop_in.envs import Plain

SCRIPT = """
    import multiprocessing, sys
    import gymnasium, envloom

    PASSWORD = "not for reports"

    class Faulty(gymnasium.Wrapper):
        def step(self, action):
            raise ValueError(" ".join(sys.argv[1:]))

    with multiprocessing.get_context("fork").Manager() as manager:
        shared = manager.dict(level=5)
        with envloom.make("CartPole-v1", 1, wrappers=[Faulty]) as pool:
            pool.reset()
            pool.step([0])
            pool.set_attr("shared", shared)
            pool.call("__setattr__", "read", lambda: shared["level"])
            print(pool.call("read")[0], pool.panics()[0].report_path)
            print(multiprocessing.current_process().authkey.hex())
"""


def test_workers_have_its_arguments_authkey_and_source(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, script, "--gravity", "1.6"]
    level, path, authkey = subprocess.check_output(command, text=True, timeout=60).split()
    script.write_text("# rewritten since\n" * 30)
    report = read_report(path)
    assert (level, report.panic.message) == ("5", "ValueError: --gravity 1.6")
    with open(path, "rb") as file:
        stored = file.read()
    assert base64.b64encode(bytes.fromhex(authkey)) not in stored and not report.recipe.authkey
    assert b"not for reports" not in stored
    again = replay(report).playback.panic
    assert (again.signature, again.message) == (report.panic.signature, report.panic.message)
    for panic in report.panic, again:
        assert 'train.py", line 9, in step\n    raise ValueError(" ".join' in panic.traceback


def test_spawned_workers_have_the_arguments_and_authkey_too():
    def seen(_):
        return sys.argv, bytes(multiprocessing.current_process().authkey)

    with envloom.make(Plain, 1, start_method="spawn") as pool:
        assert pool.call("apply", seen) == [seen(None)]


def test_no_class_is_rewritten_by_an_instance_that_travels():
    class Stats:
        seen = 0

    class Failure(Exception):
        seen = 0

    class Telling(Plain):
        def step(self, action):
            Stats.seen += 100
            if action == 1:
                raise Failure
            return *super().step(action)[:4], {"stats": Stats()}

    with envloom.VectorEnv([Telling], on_fault="raise") as envs:
        envs.reset()
        Stats.seen = Failure.seen = 7
        assert type(envs.step([0])[4]["stats"][0]) is Stats
        assert envs.call("apply", lambda _: Stats.seen) == (100,)
        assert type(envs.call("apply", lambda _: Stats())[0]) is Stats
        with pytest.raises(Failure):
            envs.step([1])
    assert (Stats.seen, Failure.seen) == (7, 7)


def test_a_report_is_small_and_still_has_every_registered_id(monkeypatch):
    for name in list(gymnasium.registry):  # other tests' imports add many
        monkeypatch.delitem(gymnasium.registry, name)
    for k in range(1_000):
        spec = gymnasium.envs.registration.EnvSpec(f"Task{k}-v0", Plain, kwargs={"reward": k})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with envloom.make(lambda: gymnasium.make("Task500-v0"), 1) as pool:
        pool.reset()
        pool.step([1])
        [panic] = pool.panics()
    assert panic.report_path.stat().st_size < 40_000
    assert replay(panic.report_path).playback.panic.fingerprint == panic.fingerprint
