import numpy as np

from envloom.shared.own_generators import public_state, raw_state


def test_the_raw_state_follows_the_generator_through_half_used_draws():
    generator = np.random.default_rng(7)
    raw = raw_state(generator)
    for draw in (generator.random, lambda: generator.integers(9, dtype=np.uint32)) * 3:
        draw()
        assert public_state(bytes(raw)) == generator.bit_generator.state


def test_other_generators_have_no_raw_state():
    others = None, np.random.RandomState(0), np.random.Generator(np.random.Philox(0))
    assert [raw_state(other) for other in others] == [None] * 3
