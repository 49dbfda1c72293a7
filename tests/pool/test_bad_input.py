"""Each mistake gets an error that names it, and a running pool stays usable."""

import os
import pickle
import re
import threading

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import envloom
from tests.support import probes
from tests.support.probes import Counter, Puppet


@pytest.fixture(scope="module")
def pool():
    with envloom.make(Counter, 3, num_workers=2) as pool:
        yield pool


@pytest.fixture(scope="module")
def hybrid():
    pair = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (), np.float16)])
    space = spaces.Dict(byte=spaces.Box(0, 255, (1,), np.uint8), pair=pair)
    with envloom.make(Puppet, 1, env_kwargs={"action_space": space}) as pool:
        yield pool


def refuses(error, message):
    return pytest.raises(error, match=re.escape(message))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "unknown env id 'Cartpole-v1'. Did you mean 'CartPole-v1'?"),
        ("Pong-v5", "Did you mean 'ALE/Pong-v5'?"),
        ("no_such_module:Env", "no module named 'no_such_module'"),
        ("tests.support.probes:Countr", "Did you mean 'Counter'?"),
        (dict, "expected a Gymnasium or PettingZoo env but received {}"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "pass batched=True"),
        (lambda: os._exit(3), "building env 0 failed: the process exited with code 3"),
    ],
)
def test_an_env_that_cannot_be_built_is_named_and_leaves_no_process(env, message):
    before = set(psutil.Process().children())
    with refuses(envloom.EnvloomError, message):
        envloom.make(env, 1)
    assert set(psutil.Process().children()) <= before


def test_a_constructor_that_raises_shows_its_traceback():
    with refuses(envloom.EnvloomError, "building env 2 failed") as caught:
        envloom.make([Counter, Counter, probes.broken_constructor], num_workers=2)
    assert "in broken_constructor" in str(caught.value)
    assert "LookupError: the level file is missing" in str(caught.value)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("HalfCheetah-v5", "mujoco", "mujoco"),
        ("envloom/Swarm-v0", "pettingzoo", "pettingzoo"),
    ],
)
def test_a_missing_extra_names_its_install_command(env, module, extra, tmp_path, monkeypatch):
    # With None in sys.modules, Python treats the package as not installed.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with refuses(envloom.EnvloomError, f"pip install 'envloom[{extra}]'"):
        envloom.make(env, 1)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Counter, 2), {"num_worker": 1}, TypeError, "Did you mean 'num_workers'?"),
        ((Counter, 2), {"render_mode": "human"}, TypeError, "go in env_kwargs"),
        ((Counter,), {}, TypeError, "num_envs: expected"),
        ((Counter, 0), {}, ValueError, "num_envs: expected an integer from 1"),
        ((Counter(), 2), {}, TypeError, "env: expected a Gymnasium id"),
        (([],), {}, TypeError, "but received []"),
        (([Counter], 2), {}, ValueError, "expected 2 callables, one per env, but received 1"),
        ((Counter, 1), {"env_kwargs": {"label": threading.Lock()}}, TypeError, "env_kwargs cannot"),
    ],
)
def test_a_wrong_argument_to_make_is_refused(arguments, options, error, message):
    with refuses(error, message):
        envloom.make(*arguments, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.step([0, 1]), ValueError, "expected shape (3,) but received (2,)"),
        (lambda p: p.step(np.zeros((3, 1), int)), ValueError, "(3,) but received (3, 1)"),
        (lambda p: p.step(1), ValueError, "expected shape (3,) but received ()"),
        (lambda p: p.step([0, 1, 0.5]), ValueError, "int64 can hold but received 0.5"),
        (lambda p: p.step([0, 1, np.nan]), ValueError, "int64 can hold but received nan"),
        (lambda p: p.step([0, 1, 1 << 80]), ValueError, "expected values that int64 can hold"),
        (lambda p: p.step([0, 1, [2]]), ValueError, "expected a regular array"),
        (lambda p: p.step(["0", "1", "2"]), TypeError, "expected numbers"),
        (lambda p: p.step(None), TypeError, "expected numbers but received None"),
        (lambda p: p.step({0: 1, 1: 1}), ValueError, "expected an action for 2"),
        (lambda p: p.send([0], env_ids=[2]), ValueError, "expected all envs"),
        (lambda p: p.recv(), envloom.EnvloomError, "call send() before recv()"),
        (lambda p: p.recv(-1), ValueError, "timeout: expected 0 or more seconds"),
        (lambda p: p.reset(env_ids=[3]), ValueError, "expected 0 to 2 but received 3"),
        (lambda p: p.reset(env_ids=[-1]), ValueError, "expected 0 to 2 but received -1"),
        (lambda p: p.reset(env_ids=[1, 1]), ValueError, "expected each env once"),
        (lambda p: p.reset(env_ids=[True] * 3), TypeError, "np.flatnonzero(mask)"),
        (lambda p: p.reset(seed=-1), ValueError, "seed: expected an integer from 0"),
        (lambda p: p.reset(seed=1.5), TypeError, "seed: expected an integer but received 1.5"),
        (lambda p: p.reset(seed=[1]), ValueError, "expected 3 seeds but received 1"),
        (lambda p: p.reset(options={"x": threading.Lock()}), TypeError, "cannot be sent"),
        (pickle.dumps, TypeError, "a Pool cannot be pickled"),
    ],
)
def test_a_refused_call_steps_no_env_and_spoils_no_batch(pool, call, error, message):
    first, second = pool.reset(), pool.step([4, 5, 6])
    with refuses(error, message):
        call(pool)
    assert (first.rewards.tolist(), second.rewards.tolist()) == ([0, 0, 0], [4, 5, 6])
    assert pool.step([7, 8, 9]).obs.tolist() == [[2, 7], [2, 8], [2, 9]]


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"byte": [[300]], "pair": ([0], [0])}, "actions['byte']: expected values that uint8 can"),
        ({"byte": [[-1]], "pair": ([0], [0])}, "uint8 can hold but received -1"),
        ({"byte": [[1]], "pair": ([0], [1e9])}, "actions['pair'][1]: expected values that float16"),
        ({"byte": [[1]], "pair": ([0],)}, "expected actions['pair'][1]"),
        ({"byte": [[1]]}, "expected actions['pair']"),
        (np.zeros((1, 3)), "expected actions['byte']"),
    ],
)
def test_a_wrong_part_of_a_nested_action_is_named(hybrid, actions, message):
    hybrid.reset()
    with refuses(ValueError, message):
        hybrid.step(actions)
    assert hybrid.get_attr("actions") == [[]]


def test_calls_out_of_order_say_what_to_call_first():
    with envloom.make(Counter, 2, autoreset="disabled", env_kwargs=[{}, {"length": 1}]) as pool:
        with refuses(envloom.EnvloomError, "call reset() before the first step"):
            pool.step([0, 0])
        with refuses(envloom.EnvloomError, "call reset() first"):
            pool.obs_fingerprints()
        with refuses(envloom.EnvloomError, "the first reset must be of all envs"):
            pool.reset(env_ids=[0])
        pool.reset()
        pool.send([0, 0])
        with refuses(envloom.EnvloomError, "call recv() before the next send"):
            pool.step([0, 0])
        pool.recv()
        with refuses(envloom.EnvloomError, "envs [1] have ended: call reset(env_ids=...)"):
            pool.step([0, 0])
        pool.reset(env_ids=[1])
        assert pool.step([0, 0]).obs[:, 0].tolist() == [2, 1]
    for call in (
        *(pool.reset, pool.recv, pool.render, pool.stats, pool.panics, pool.state_fingerprints),
        *(lambda: pool.step([0, 0]), lambda: pool.get_attr("steps"), lambda: pool.worker_pids),
    ):
        with refuses(envloom.EnvloomError, "the pool is closed"):
            call()
