"""A match gives each policy its own seat's results, on any number of envs."""

import numpy as np
import pytest

import envloom
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401


def first_legal(batch, rng):
    return batch.masks.argmax(axis=1)


def by_seed(batch, rng):
    places = zip(batch.episode_seed.tolist(), batch.decision_id.tolist(), strict=True)
    draws = [np.random.default_rng(place).random(batch.masks.shape[1]) for place in places]
    return (batch.masks * np.array(draws)).argmax(axis=1)


@pytest.mark.parametrize(
    ("library", "env"),
    [
        ("pettingzoo", "pettingzoo.classic.connect_four.connect_four:env"),
        ("weiss_sim", "weiss"),
    ],
)
def test_it_is_the_same_on_one_env_and_on_many(library, env):
    pytest.importorskip(library)
    results = []
    for size in 1, 32:
        with inline(env, size, check_actions=True) as pool:
            results.append(pool.match([first_legal, by_seed], 6, seed=3))
    one, many = results
    assert np.array_equal(one.returns, many.returns) and not many.faulted.any()
    assert (one.wins + one.draws + one.losses).tolist() == [6, 6] and one.wins.any()


def test_each_seed_is_played_from_both_seats():
    def seated(first, second):
        return lambda *x: np.where(x[0].actor == 0, first(*x), second(*x))

    with inline("envloom/Leduc-v0", 3) as pool:
        result = pool.match([first_legal, by_seed], 40, seed=5)
        there = pool.evaluate(seated(first_legal, by_seed), 20, seed=5).seat_returns
        back = pool.evaluate(seated(by_seed, first_legal), 20, seed=5).seat_returns[:, ::-1]
        mirror = pool.match([by_seed, by_seed], 10)
    assert np.array_equal(result.returns[::2], there) and np.array_equal(result.returns[1::2], back)
    assert result.wins.tolist() == (np.vstack([there, back]) > 0).sum(axis=0).tolist()
    pairs = envloom.Evaluation((there + back) / 2, np.ones(20), np.zeros(20, bool))
    np.testing.assert_allclose(result.interval, np.transpose(pairs.interval))
    assert not mirror.mean.any() and not mirror.interval.any() and mirror.returns.any()


def test_ties_are_draws_and_a_faulted_game_is_nobodys():
    returns = np.array([[1, 1, 0], [2, 0, 0], [0, 0, 0], [0, 9, 0]], float)
    result = envloom.Match(returns, np.zeros((4, 3), int), np.arange(4) == 3)
    counts = result.wins, result.draws, result.losses
    assert np.array(counts).tolist() == [[1, 0, 0], [2, 2, 1], [0, 1, 2]]


def test_bad_input_is_refused_and_the_pool_goes_on():
    with inline("CartPole-v1", 1) as pool, pytest.raises(ValueError, match="turn-based"):
        pool.match([first_legal] * 2, 2)
    with inline("envloom/Leduc-v0", 2) as pool:
        for error, words, policies, games in [
            (TypeError, "2 policies", first_legal, 2),
            (ValueError, "2 policies", [first_legal], 2),
            (TypeError, "callable", [first_legal, None], 2),
            (ValueError, "multiple of 2", [first_legal] * 2, 3),
            (ValueError, "shape", [first_legal, lambda *_: [0]], 2),
        ]:
            with pytest.raises(error, match=words):
                pool.match(policies, games)
        assert len(pool.match([first_legal] * 2, 2).returns) == 2
