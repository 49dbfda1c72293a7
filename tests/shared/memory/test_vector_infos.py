import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv

from envloom.shared.memory.info_codec import decode_infos, decode_tables
from envloom.shared.memory.vector_infos import encode_vector_infos

EACH = [
    {"x": 0.5, "ram": np.arange(3), "episode": {"r": 1.0}},
    {"x": 1.5, "ram": np.arange(3) + 1, "name": "b"},
    {"x": 2.5, "ram": np.arange(3) + 2},
    {"x": 3.5, "ram": np.arange(3) + 3, "episode": {"r": 4.0}, "name": "d"},
    {"x": 4.5, "ram": np.arange(3) + 4},
]


def batched():
    env, info = VectorEnv(), {}
    env.num_envs = len(EACH)
    for i, each in enumerate(EACH):
        info = env._add_info(info, each, i)
    return info


@pytest.mark.parametrize("envs", [[], [3], [0, 1, 3], [0, 1, 2, 3, 4]])
def test_the_wanted_envs_get_the_dicts_that_gymnasium_had_batched(envs):
    infos = decode_infos(encode_vector_infos((batched(), np.isin(range(5), envs))))
    assert sorted(infos) == envs
    for i, info in infos.items():
        assert info.keys() == EACH[i].keys()
        assert all(np.all(info[key] == value) for key, value in EACH[i].items())


def test_arrays_of_numbers_are_read_by_key_without_being_split():
    ((envs, by_key, rest),) = decode_tables(encode_vector_infos((batched(), np.arange(5) > 1)))
    assert envs.tolist() == [2, 3, 4]
    assert data_equivalence([x for _, _, x in by_key], [batched()[x][2:] for x in ("x", "ram")])
    assert rest == {3: {"episode": {"r": 4.0}, "name": "d"}}


def test_a_value_without_an_entry_for_each_env_is_every_envs():
    info = {"version": "abc", "time": np.array(7), "size": (4, 4)}
    assert decode_infos(encode_vector_infos((info, np.ones(3, bool))))[2] == info
