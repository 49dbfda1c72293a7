import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from envloom.shared.spaces.masks import (
    MAX_ID_ACTIONS,
    MaskShape,
    pack_bits,
    pack_ids,
)

BOX = Box(-1, 1, (2,))
HYBRID = Dict(a=Discrete(2, start=5), b=BOX, c=MultiDiscrete([1, 2]))
dense_masks = npst.arrays(
    bool, st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 7, 63, 64, 65, 130]))
)


def legal_ids(dense):
    return [[action for action, legal in enumerate(row) if legal] for row in dense.tolist()]


@given(dense_masks)
def test_bits_match_python_integers(dense):
    width = dense.shape[1]
    numbers = [sum(1 << action for action in row) for row in legal_ids(dense)]
    bits = pack_bits(dense)
    assert bits.dtype == np.uint64
    assert bits.tolist() == [[(n >> k) % 2**64 for k in range(0, width, 64)] for n in numbers]


@given(dense_masks)
def test_ids_match_python_lists(dense):
    ids, offsets = pack_ids(dense)
    assert (ids.dtype, offsets.dtype, len(offsets)) == (np.uint16, np.uint32, len(dense) + 1)
    assert [ids[offsets[i] : offsets[i + 1]].tolist() for i in range(len(dense))] == legal_ids(
        dense
    )


def test_ids_reach_the_last_uint16_and_no_further():
    dense = np.ones((2, MAX_ID_ACTIONS), bool)
    assert pack_ids(dense)[0].tolist() == [*range(MAX_ID_ACTIONS)] * 2
    with pytest.raises(ValueError, match=r"at most 65,536 actions .* received 65,537"):
        pack_ids(np.ones((1, MAX_ID_ACTIONS + 1), bool))


def test_packed_masks_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="expected masks of shape"):
        pack_bits(np.ones(3, bool))


@pytest.mark.parametrize(
    ("space", "width"),
    [(Discrete(4), 4), (MultiDiscrete([[2, 3], [1, 1]]), 7), (HYBRID, 5), (BOX, 0)],
)
def test_a_row_is_as_wide_as_its_branches(space, width):
    assert MaskShape(space).width == width


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Discrete(5), np.array([1, 0, 1, 0, 1], np.int8)),
        (Discrete(5), np.array([1.0, 0, 1, 0, 1])),
        (Discrete(5), [True, False, True, False, True]),
        (MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([1, 0, 1]))),
        (MultiDiscrete([[2, 1], [1, 1]]), (([1, 0], [1]), ([0], [1]))),
        (HYBRID, ([1, 0], [1], [0, 1])),
        (HYBRID, {"c": ([1], [0, 1]), "b": None, "a": [1, 0]}),
        (Tuple([BOX, Discrete(2), MultiDiscrete([1, 2])]), (None, [1, 0], ([1], [0, 1]))),
    ],
)
def test_every_way_to_give_a_mask_makes_the_same_row(space, value):
    expected = np.array([True, False, True, False, True])
    np.testing.assert_array_equal(MaskShape(space).row(value), expected, strict=True)


def test_a_row_does_not_follow_the_envs_array():
    mask = np.ones(2, bool)
    assert not np.shares_memory(MaskShape(Discrete(2)).row(mask), mask)


@pytest.mark.parametrize(
    "value",
    [[1, 0], [], None, "10101", ([1, 0, 1], [0, 1]), ([], []), {"a": 1}, [0, -np.inf, 0, 0, 0]],
)
def test_a_mask_that_does_not_fit_is_refused(value):
    with pytest.raises(ValueError, match=r"expected .* but received"):
        MaskShape(MultiDiscrete([2, 3])).row(value)


@given(npst.arrays(bool, 5), st.integers(4, 7), st.integers(-1, 1), st.integers(-1, 2))
def test_an_action_is_allowed_when_every_branch_allows_it(row, a, c0, c1):
    columns = [{5: 0, 6: 1}.get(a), {0: 2}.get(c0), {0: 3, 1: 4}.get(c1)]
    legal = [column is not None and bool(row[column]) for column in columns]
    action = {"a": np.int64(a), "b": np.zeros(2), "c": np.array([c0, c1])}
    assert MaskShape(HYBRID).allows(row, action) is all(legal)
    assert MaskShape(HYBRID["a"]).allows(row[:2], a) is legal[0]
