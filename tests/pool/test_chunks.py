"""A chunk equals the same actions under `step`, with envs held at their episode's end."""

import os
import signal

import gymnasium
import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.diagnosis.replay.replay import replay
from tests.diagnosis.envs import Lock
from tests.diagnosis.faulting import OPENING
from tests.support import serving
from tests.support.comparing import kill_worker

FIELDS = "obs", "actions", "terminated", "truncated", "valid", "episode_return", "episode_index"


class Telling(gymnasium.Wrapper):
    """Uneven rewards, and infos."""

    def reset(self, **kwargs):
        obs, _ = self.env.reset(**kwargs)
        return obs, {"began": float(obs[0])}

    def step(self, action):
        obs, _, *flags, _ = self.env.step(action)
        return obs, float(obs[2]), *flags, {"lean": [float(obs[2])]}


def row(batch, i):
    ended = batch.final_obs is not None and (batch.terminated[i] or batch.truncated[i])
    last = (batch.final_obs[i].tolist(), batch.final_infos[i]) if ended else None
    return [getattr(batch, name)[i].tolist() for name in FIELDS], batch.infos[i], last


def held_steps(pool, actions):
    rows, sums, taken = {}, np.zeros(len(actions)), np.zeros(len(actions), int)
    moving = list(range(len(actions)))
    for column in actions.T:
        batch = pool.step(column[moving], moving)
        rows |= {i: row(batch, i) for i in moving}
        for i in moving:
            last_info = (rows[i][2] or (None, batch.infos[i]))[1]
            sums[i] += last_info["lean"][0] if batch.valid[i] else 0
            taken[i] += batch.valid[i]
        over = batch.terminated | batch.truncated | ~batch.valid
        if not (moving := [i for i in moving if not over[i]]):
            break
    return [rows[i] for i in sorted(rows)], np.float32(sums).tolist(), taken.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 3},
        {"num_workers": 2, "autoreset": "next_step", "standby": False},
        {"num_workers": 2, "start_method": "inline"},
    ],
    ids=["same_step", "next_step", "inline"],
)
def test_chunks_equal_held_steps_also_between_kills_steps_and_rollouts(options):
    common, rng = {"seed": 0, "wrappers": [Telling]}, np.random.default_rng(0)
    with (
        envloom.make("CartPole-v1", 5, **common, **options) as pool,
        envloom.make("CartPole-v1", 5, **common, **options | {"start_method": "inline"}) as twin,
    ):
        kept, _, _ = [], pool.reset(), twin.reset()
        for turn in range(40):
            actions = rng.integers(2, size=(5, rng.choice([1, 2, 8, 8, 31])))
            kept.append((pool.step_chunk(actions), held_steps(twin, actions)))
            if turn % 13 == 5 and "start_method" not in options:
                kill_worker(pool, 0)
            for each in (pool, twin) * (turn % 7 == 0):
                assert each.step([0] * 5).steps_taken is None
                each.rollout(np.ones((2, 5), int), 2)
        assert pool.stats()["env_steps"] == twin.stats()["env_steps"]
    for batch, expected in kept:
        rows = [row(batch, i) for i in range(5)]
        assert (rows, batch.rewards.tolist(), batch.steps_taken.tolist()) == expected


@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_fault_in_a_chunk_stops_that_env_alone_and_replays(how):
    actions = np.zeros((2, 11), np.int64)
    actions[1, :10] = OPENING
    with envloom.make(Lock, 2, num_workers=1, env_kwargs={"length": 12, "how": how}) as pool:
        pool.reset()
        batch = pool.step_chunk(actions)
        assert batch.valid.tolist() == [True, False] and batch.steps_taken.tolist() == [11, 10]
        assert batch.engine_status[0] == Status.OK != batch.engine_status[1]
        assert replay(pool.panics()[0].report_path).recurred


def test_after_ctrl_c_the_chunk_ends_and_the_pool_goes_on():
    def interrupting(action, learner=os.getpid()):  # noqa: B008
        if action == 1:
            os.kill(learner, signal.SIGINT)
        return 0

    def wrap(env):
        return gymnasium.wrappers.TransformAction(env, interrupting, None)

    with envloom.make("MountainCar-v0", 2, wrappers=[wrap]) as pool:
        pool.reset()
        with pytest.raises(KeyboardInterrupt):
            pool.step_chunk([[0, 1, *[0] * 98], [0] * 100])
            signal.pause()
        assert pool.step([0, 0]).episode_length.tolist() == [101, 101]


def test_a_lease_takes_chunks():
    with (
        serving("Pendulum-v1", "-n", 4, "-w", 2),
        envloom.connect("test", 2) as first,
        envloom.connect("test", 2) as second,
    ):
        actions = np.linspace(-2, 2, 16).reshape(2, 8, 1)
        first.reset(seed=0), second.reset(seed=0)
        steps = [first.step(column) for column in actions.swapaxes(0, 1)]
        batch = second.step_chunk(actions)
    assert np.array_equal(batch.obs, steps[-1].obs)
    assert np.array_equal(batch.rewards, np.float32(steps[-1].episode_return))


def test_what_cannot_be_a_chunk_is_refused_and_costs_no_step():
    with envloom.make("CartPole-v1", 2, start_method="inline") as pool:
        pool.reset()
        for wrong in [0, 1], np.zeros((3, 4), int), np.zeros((2, 0), int), np.full((2, 2), 0.5):
            with pytest.raises(ValueError, match="actions"):
                pool.step_chunk(wrong)
        assert pool.step_chunk([[0], [1]]).episode_length.tolist() == [1, 1]
    with envloom.make("CartPole-v1", 2, start_method="inline", batched=True) as pool:
        pool.reset()
        with pytest.raises(envloom.UsageError, match="batched"):
            pool.step_chunk([[0], [1]])
