"""The journal keeps long actions within a budget, and what must replay or recover still does."""

import os
import zlib

import gymnasium
import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from envloom.shared import system

LONG = 60_000  # characters. The least budget, 1 MiB, holds 17 such actions.


class Reader(gymnasium.Env):
    """Observes a checksum of all that it has read. Any episode ends on a full stop."""

    observation_space = gymnasium.spaces.Discrete(1 << 32)
    action_space = gymnasium.spaces.Text(LONG)
    checksum = 0

    def reset(self, *, seed=None, options=None):
        return self.checksum, {}

    def step(self, action):
        if action == "abort":
            os.abort()
        self.checksum = zlib.crc32(action.encode(), self.checksum)
        return self.checksum, 0.0, action.endswith("."), False, {}


@pytest.fixture(scope="module")
def pool():
    with envloom.make(Reader, 2, num_workers=1, journal_size=200, seed=0) as pool:
        yield pool


def spilled_bytes(pool):
    folder = f"/proc/{pool.server_pid}/fd"
    files = [f"{folder}/{name}" for name in os.listdir(folder)]
    return max(os.stat(x).st_blocks * 512 for x in files if "envloom-spill" in os.path.realpath(x))


@pytest.mark.skipif(not system.LINUX, reason="only Linux frees the pages of a file")
def test_a_short_text_takes_no_page_and_long_ones_stay_within_the_budget(pool):
    pool.reset()
    for _ in range(100):
        pool.step(["x" * 100] * 2)
    assert spilled_bytes(pool) < 100_000
    for _ in range(100):
        pool.step(["x" * LONG] * 2)
    assert 2 << 20 < spilled_bytes(pool) < 3 << 20


def test_past_the_budget_a_short_episode_replays_and_a_neighbour_goes_on(pool):
    checksum = int(pool.reset().obs[1])
    for k in range(100):
        actions = [str(k).rjust(LONG) + "." * (k % 3 == 0), str(k).ljust(LONG)]
        checksum = zlib.crc32(actions[1].encode(), checksum)
        pool.step(actions)
    batch = pool.step(["abort", ""])
    assert (batch.obs[1], batch.engine_status.tolist()) == (checksum, [envloom.Status.CRASH, 0])
    assert replay(pool.panics()[-1].report_path).recurred
    pool.step(["", "abort"])
    with pytest.raises(envloom.EnvloomError, match="more than the journal's 1,048,576 bytes"):
        replay(pool.panics()[-1].report_path)
