"""Every Gymnasium space goes to the envs as an action and comes back as an observation, exactly."""

import pickle

import numpy as np
import pytest
from gymnasium import Env, spaces

import envloom
from tests.support.comparing import assert_same, row_of
from tests.support.probes import Echo

ENVS = 3


def whole_range(dtype, shape):
    limits = np.iinfo(dtype)
    return spaces.Box(limits.max - 100, limits.max, shape, dtype)


LEAVES = {
    "float16": spaces.Box(-6e4, 6e4, (3,), np.float16),
    "float32 image": spaces.Box(-1, 1, (2, 3, 1, 2), np.float32),
    "float64 scalar": spaces.Box(-1, 1, (), np.float64),
    "bool": spaces.Box(0, 1, (5,), np.bool_),
    "no entries": spaces.Box(0, 1, (0,), np.float32),
    **{
        np.dtype(dtype).name: whole_range(dtype, (3,))
        for dtype in (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32)
    },
    "int64 scalar": spaces.Box(-9, 9, (), np.int64),
    "uint64": spaces.Box(0, 1 << 62, (2,), np.uint64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, -1], [7, 0]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "text": spaces.Text(600, min_length=0, charset="aé語 \n"),
    "sequence": spaces.Sequence(spaces.Discrete(4)),
    "stacked sequence": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (3,)), spaces.Discrete(2)),
    "one of": spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
}
SPACES = {
    "every leaf": spaces.Dict(LEAVES),
    "nested": spaces.Tuple(
        [
            spaces.Dict(a=spaces.Tuple([LEAVES["discrete"], LEAVES["text"]]), b=spaces.Dict()),
            spaces.Dict({1: LEAVES["bool"], 2: spaces.Tuple([])}),
        ]
    ),
    "one part": spaces.Dict(only=LEAVES["float16"]),
    "empty": spaces.Dict(),
    **{name: LEAVES[name] for name in ("float64 scalar", "discrete", "multi-binary", "graph")},
}


def batch_of(space, rows):
    if isinstance(space, spaces.Dict):
        return {key: batch_of(part, [row[key] for row in rows]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(batch_of(part, [row[k] for row in rows]) for k, part in enumerate(space))
    return rows if space.shape is None else np.stack(rows)


@pytest.mark.parametrize("name", SPACES)
def test_values_and_dtypes_survive_the_round_trip(name):
    space = SPACES[name]
    space.seed(0)

    def assert_rows(batched, rows):
        assert_same([row_of(batched, i, space) for i in range(ENVS)], rows)

    with envloom.make(Echo, ENVS, env_kwargs={"space": space}, num_workers=2) as pool:
        assert pool.single_observation_space == pool.single_action_space == space
        first = space.sample()
        assert_rows(pool.reset(options={"first": first}).obs, [first] * ENVS)
        for _ in range(3):
            rows = [space.sample() for _ in range(ENVS)]
            batch = pool.step(batch_of(space, rows))
            assert_rows(batch.obs, rows)
            assert_rows(pickle.loads(pickle.dumps(batch)).obs, rows)

            rows = [space.sample() for _ in range(ENVS)]
            batch = pool.step(rows if isinstance(space, spaces.Dict) else batch_of(space, rows))
            assert_rows(batch.final_obs, rows)
            assert_rows(batch.copy().final_obs, rows)
            assert_rows(batch.obs, [first] * ENVS)
        assert pool.panics() == []


def test_the_largest_integers_are_not_rounded():
    space = spaces.Box(0, np.iinfo(np.uint64).max, (2,), np.uint64)
    with envloom.make(Echo, 1, env_kwargs={"space": space}) as pool:
        assert pool.reset(options={"first": [2**64 - 1, 1]}).obs.tolist() == [[2**64 - 1, 1]]
        assert pool.step([[3, 2**63 + 1]]).obs.tolist() == [[3, 2**63 + 1]]


def test_a_text_of_megabytes_goes_both_ways():
    with envloom.make(Echo, 2, env_kwargs={"space": spaces.Text(1 << 22)}) as pool:
        pool.reset(options={"first": "a"})
        assert pool.step(["ab" * (1 << 21), "c"]).obs == ("ab" * (1 << 21), "c")
        with pytest.raises(TypeError, match="expected a list of 2 actions"):
            pool.step("ab")
        with pytest.raises(ValueError, match="expected 2 actions but received 1"):
            pool.step(["ab"])


class Parrot(Env):
    observation_space = action_space = spaces.Dict(said=spaces.Text(9), loud=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return {"said": "ready", "loud": 0}, {}

    def step(self, action):
        return action, 0.0, False, False, {}


def test_a_map_by_env_id_takes_actions_of_no_fixed_size():
    with envloom.make(Parrot, 2, start_method="inline") as pool:
        pool.reset()
        obs = pool.step({1: {"said": "right", "loud": 1}, 0: {"said": "left", "loud": 0}}).obs
        assert obs["said"] == ("left", "right") and obs["loud"].tolist() == [0, 1]
