"""The env that takes its worker past `memory_cap` is blamed, and its neighbours go on."""

import contextlib
import ctypes
import mmap
import os
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.diagnosis.replay.replay import replay
from envloom.shared import system
from tests.support.watched import invoke

pytestmark = pytest.mark.skipif(not system.LINUX, reason="memory_cap needs Linux")

CAP, MB = 200_000_000, 1_000_000
MOST = 1000  # MB, at which each would stop by itself, were the cap not to hold
_LEAKED = []


def steadily(env):
    env.held = [b"x" * MB for _ in range(MOST)]


def at_once(env):
    env.held = b"x" * (MOST * MB)


def in_secret(env):
    with contextlib.suppress(MemoryError):
        steadily(env)


def in_c(env):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    for _ in range(MOST):
        ctypes.memset(malloc(MB) or os.abort(), 1, MB)


def shared(env):
    env.held = mmap.mmap(-1, 250 * MB)
    for _ in range(250):
        env.held.write(b"x" * MB)
    time.sleep(600)


def in_daemons(env):
    """None of them passes the cap alone, and none is the worker's descendant any more."""
    code = f"import time; held = b'x' * {80 * MB}; time.sleep(600)"
    subprocess.run(f'{sys.executable} -S -c "{code}" & ' * 3, shell=True, check=True)
    time.sleep(600)


def in_stacks(env):
    threading.stack_size(16 << 20)
    for _ in range(MOST // 16):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()


def globally(env):
    _LEAKED.append(b"x" * (20 * MB))


WAYS = [None, steadily, at_once, in_secret, in_c, shared, in_daemons, in_stacks, globally]


class Eater(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(len(WAYS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1), {}

    def step(self, action):
        if action:
            WAYS[action](self)
        return self.np_random.random(1), 0.0, False, False, {}


def make(**options):
    return envloom.make(Eater, 3, num_workers=1, seed=0, **options)


@pytest.fixture(scope="module")
def pool():
    with make(memory_cap=CAP, fault_budget=None) as pool:
        yield pool


@pytest.mark.parametrize("way", WAYS[1:-1], ids=lambda way: way.__name__)
def test_the_env_is_blamed_and_its_neighbours_go_on_exactly(pool, way):
    pool.reset(seed=0)
    batches = [pool.step([0, action, 0]).copy() for action in (0, WAYS.index(way), 0)]
    statuses = [batch.engine_status.tolist() for batch in batches]
    assert statuses == [[0, 0, 0], [0, Status.OUT_OF_MEMORY, 0], [0, 0, 0]]
    for env in 0, 2:
        alone = np.random.default_rng(env).random(4)[1:]
        assert [batch.obs[env, 0] for batch in batches] == alone.tolist()
    panic = pool.panics()[-1]
    assert (panic.env_id, panic.stage) == (1, "step") and "memory_cap" in panic.message
    if way is steadily:
        assert "in steadily" in panic.traceback and replay(panic.report_path).recurred
        assert "without its memory_cap" in invoke("replay", panic.report_path, "--pdb").output


def test_a_leak_that_a_standby_would_keep_ends_with_a_new_worker(pool):
    pool.reset(seed=0)
    batches = [pool.step([0, WAYS.index(globally), 0]).copy() for _ in range(14)]
    assert all(batch.valid[[0, 2]].all() for batch in batches)
    faults = [k for k, batch in enumerate(batches) if batch.engine_status[1]]
    assert faults and len(faults) <= 4


def test_a_cap_that_a_new_worker_already_passes_is_refused():
    with pytest.raises(envloom.EnvloomError, match="memory_cap"):
        make(memory_cap="5MB")
