import numpy as np

import envloom
from envloom.client.pool import core_of


def test_actions_of_the_space_s_own_dtype_and_shape_skip_the_parser(monkeypatch):
    with envloom.make("CartPole-v1", 2, num_workers=1) as pool:
        pool.reset()
        parsed, core = [], core_of(pool)
        monkeypatch.setattr(core, "write_actions", lambda actions, *_: parsed.append(actions))
        pool.step(np.array([0, 1]))
        pool.send(np.array([1, 0]))
        assert pool.recv().valid.all()
        pool.step([1, 1])
        assert parsed == [[1, 1]]
