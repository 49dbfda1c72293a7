import functools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from envloom.shared.spaces.joining import RowSpaces, Unjoinable, join
from envloom.shared.spaces.leaves import describe
from envloom.shared.spaces.masks import MaskShape
from envloom.shared.spaces.padding import BadOutput, LackedAction, Padding


@pytest.mark.parametrize(
    ("one", "other", "joined"),
    [
        (Box(1, 2, (1,)), Box(3, 4, (2,)), Box(np.float32([1, 0]), np.float32([4, 4]))),
        (Box(0, 1, (1, 3)), Box(0, 1, (2, 1), float), Box(np.zeros((2, 3)), np.array([[1.0, 1, 1], [1, 0, 0]]), dtype=float)),  # noqa: E501
        (Box(0, 9, (), np.uint8), Box(-1, 1, (), np.int8), Box(-1, 9, (), np.int16)),
        (Discrete(3), Discrete(2, start=-1), Discrete(4, start=-1)),
        (MultiDiscrete([5]), MultiDiscrete([2, 2], start=[0, 3]), MultiDiscrete([5, 5])),
        (MultiBinary(2), MultiBinary(3), MultiBinary(3)),
        (Tuple([Discrete(2)]), Tuple([Discrete(3), Box(1, 2)]), Tuple([Discrete(3), Box(0, 2)])),
        (Dict(b=Text(3)), Dict(a=Discrete(1, start=2), b=Text(3)), Dict([("b", Text(3)), ("a", Discrete(3))])),  # noqa: E501
    ],
)  # fmt: skip
def test_the_joined_space_is_the_smallest_that_holds_both(one, other, joined):
    assert describe(join(one, other)) == describe(joined)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Box(0, 1), Discrete(2)),
        (Box(0, 1, (2,)), Box(0, 1, (2, 2))),
        (Box(0, 1), Box(0, 1, dtype=int)),
        (Box(0, 1, dtype=np.uint64), Box(0, 1, dtype=np.int64)),
        (Text(3), Text(4)),
        (Dict(a=Text(3)), Dict(b=Discrete(2))),
    ],
)
def test_actions_that_no_space_holds_are_refused(one, other):
    with pytest.raises(Unjoinable, match="but received"):
        join(one, other, of_actions=True)


small, starts = st.integers(1, 3), st.integers(-2, 2)
PARTS = {
    "choice": st.builds(Discrete, small, start=starts),
    "grid": st.builds(
        lambda rows, columns, n, start: MultiDiscrete(
            np.full((rows, columns), n), start=np.full((rows, columns), start)
        ),
        *(small, small, small, starts),
    ),
    "push": st.builds(
        lambda n, low, dtype: Box(low, low + 1, (n,), dtype),
        *(small, starts, st.sampled_from([np.float32, np.float64])),
    ),
    "flags": st.builds(MultiBinary, small),
}


@settings(max_examples=40, deadline=None)
@given(st.lists(st.fixed_dictionaries({}, optional=PARTS).map(Dict), min_size=3, max_size=3))
def test_values_go_both_ways_and_the_mask_allows_just_the_envs_own_actions(spaces):
    rows = [RowSpaces(space, space) for space in spaces]
    joined = functools.reduce(RowSpaces.join, rows)
    assert joined.identity() == rows[0].join(rows[1].join(rows[2])).identity(), "any sharding"
    shape = MaskShape(joined.action_space)
    for row in rows:
        padding, value = Padding(row, joined), row.action_space.sample()
        padded = padding.observation(value)
        own = {key: x[()] if np.ndim(x) == 0 else x for key, x in padded.items()}
        assert joined.observation_space.contains(own)
        np.testing.assert_equal(back := padding.action(padded), value)
        assert row.action_space.contains(back)
        if joined.masked:
            mask = padding.mask(None)
            assert shape.allows(mask, padded)
            lacked = len(shape.sizes) - len(MaskShape(row.action_space).sizes)
            assert mask.sum() == MaskShape(row.action_space).width + lacked


def test_what_fits_only_the_joined_spaces_is_refused():
    own = RowSpaces(Box(0, 1, (2,)), Discrete(2, start=1))
    padding = Padding(own, own.join(RowSpaces(Box(0, 1, (3,)), Discrete(4))))
    assert padding.mask([0, 1]).tolist() == [0, 0, 1, 0]
    for action in 0, 3:
        with pytest.raises(LackedAction, match=f"Discrete.2, start=1. but received {action}"):
            padding.action(action)
    with pytest.raises(BadOutput, match=r"expected shape \(2,\) but received \(3,\)"):
        padding.observation(np.zeros(3, np.float32))
    with pytest.raises(BadOutput, match="expected a mask of 2 actions but received 4"):
        padding.mask([1, 1, 1, 1])


def test_a_mask_that_only_one_task_observes_forbids_the_other_nothing():
    plain = RowSpaces(Dict(x=Discrete(2)), Discrete(2))
    joined = plain.join(RowSpaces(Dict(x=Discrete(2), action_mask=MultiBinary(2)), Discrete(2)))
    assert Padding(plain, joined).view({"x": 1}, {})[1]["action_mask"].tolist() == [1, 1]
