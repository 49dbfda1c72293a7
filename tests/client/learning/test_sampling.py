import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector.utils import batch_space
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import envloom
from envloom.client.learning.sampling import sample_legal
from envloom.server.envs.leduc import LeducPoker


@given(
    npst.arrays(bool, (4, 6)),
    npst.arrays(float, (4, 6), elements=st.floats(-20, 20)),
    st.integers(0, 99),
)
def test_each_branch_is_legal_and_its_log_probability_is_a_softmax(masks, logits, seed):
    space = MultiDiscrete([2, 1, 3], start=[5, 0, -1])
    uniform = sample_legal(masks, space, rng=seed)
    weighted, log_probs = sample_legal(masks, space, logits=logits, rng=seed)
    branches = [{5: 0, 6: 1}, {0: 2}, {-1: 3, 0: 4, 1: 5}]
    for row in range(4):
        expected = 0.0
        for branch, columns in enumerate(branches):
            weights = {a: math.exp(logits[row, c]) for a, c in columns.items() if masks[row, c]}
            weights = weights or {min(columns): 1.0}
            assert uniform[row, branch] in weights
            expected += math.log(weights[weighted[row, branch]] / sum(weights.values()))
        assert log_probs[row] == pytest.approx(expected, abs=1e-4)


def test_actions_come_as_often_as_they_should():
    masks = np.tile([True, False, True, True], (20_000, 1))
    logits = np.tile([1000, np.nan, 1000 + math.log(3), -np.inf], (20_000, 1))
    uniform = sample_legal(masks, rng=0)
    weighted, _ = sample_legal(masks, logits=logits, rng=0)
    assert np.bincount(uniform) / 20_000 == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.015)
    assert np.bincount(weighted) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.015)


def test_a_hybrid_space_gets_whole_actions_and_a_seed_repeats_them():
    space = Dict(a=Discrete(2, start=3), b=Box(1, 2, (2,)), c=MultiDiscrete([[1], [2]]))
    masks = np.tile([False, True, True, False, True], (3, 1))
    actions = sample_legal(masks, space, rng=1)
    assert actions in batch_space(space, 3)
    assert (actions["a"].tolist(), actions["c"].tolist()) == ([4] * 3, [[[0], [1]]] * 3)
    np.testing.assert_equal(sample_legal(masks, space, rng=1), actions)
    assert sample_legal(masks[:0], space)["b"].shape == (0, 2)


@pytest.mark.parametrize(
    ("masks", "arguments"),
    [
        (None, {}),
        ([True, False], {}),
        (np.ones((1, 1), np.uint64), {}),
        ([[True, False]], {"space": 2}),
        ([[True, False]], {"space": Discrete(3)}),
        ([[True, False]], {"logits": [0.0, 0.0]}),
        ([[True, False]], {"logits": [[np.nan, 0.0]]}),
        ([[True, False]], {"logits": [[-np.inf, 0.0]]}),
    ],
)
def test_bad_arguments_say_what_was_expected(masks, arguments):
    with pytest.raises((ValueError, TypeError), match=r"expected .* but received"):
        sample_legal(masks, **arguments)


def test_a_pool_plays_the_same_legal_games_in_every_mask_format():
    games = []
    for mask_format in "dense", "bits", "ids":
        options = {"num_workers": 1, "seed": 0, "mask_format": mask_format, "check_actions": True}
        with envloom.make(LeducPoker, 4, **options) as pool:
            batch, moves = pool.reset(), []
            for step in range(30):
                moves.append(sample_legal(batch, rng=step).tolist())
                batch = pool.step(moves[-1])
                assert batch.valid.all()
            games.append(moves)
    assert games[0] == games[1] == games[2]


def test_a_pool_without_masks_allows_every_action():
    with envloom.make("CartPole-v1", 32, num_workers=1, seed=0) as pool:
        assert set(sample_legal(pool.reset(), rng=0)) == {0, 1}
