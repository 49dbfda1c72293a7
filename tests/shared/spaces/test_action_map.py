import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from hypothesis import strategies as st

from envloom.shared.spaces.action_map import ActionMap
from envloom.shared.spaces.actions import route_actions, stack_actions

HYBRID = Dict(move=Box(-1, 1, (2,)), pick=MultiDiscrete([3, 2]))
SPACES = [
    Box(-1, 1, (2, 2)),
    Discrete(3, start=-1),
    MultiDiscrete([3, 2], start=[1, 5]),
    HYBRID,
    Tuple([Discrete(2), HYBRID, MultiBinary(2), Box(1, 2, ())]),
]
ids = st.integers(0, 5)


def sampled(space, rows):
    batched = batch_space(space, rows)
    batched.seed(0)
    actions = batched.sample()
    return actions, list(iterate(batched, actions))


@given(
    st.sampled_from([(2, (9, 9)), (2, ()), (0, (9, 9))]),
    st.lists(st.dictionaries(ids, st.integers(0, 8)) | st.lists(ids), max_size=12),
)
def test_a_map_behaves_like_two_dicts(sizes, operations):
    size, branches = sizes
    actions = ActionMap(continuous_size=size, discrete_branches=branches)
    applied, waiting = {}, {}
    for operation in operations:
        if isinstance(operation, dict):
            rows = [[value, 8 - value] for value in operation.values()]
            actions.submit(
                operation, continuous=rows if size else None, discrete=rows if branches else None
            )
            waiting.update(zip(operation, rows, strict=True))
        else:
            actions.update(terminated=operation)
            applied = {k: v for k, v in applied.items() if k not in operation} | waiting
            waiting = {}
        assert set(actions) == set(applied)
        for part, present in (actions.continuous, size), (actions.discrete, branches):
            assert {k: v.tolist() for k, v in part.items()} == (applied if present else {})


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_actions_keep_the_structure_of_their_space(space):
    batch, rows = sampled(space, 3)
    actions = ActionMap(space)
    actions.submit(["a", "b", "c"], batch)
    actions.update()
    np.testing.assert_equal(list(actions.values()), rows)
    np.testing.assert_equal(stack_actions(space, actions, "abc"), batch)
    np.testing.assert_equal(stack_actions(space, dict(actions), "abc"), batch)

    from_parts = ActionMap(space)
    from_parts.submit(
        actions,
        continuous=list(actions.continuous.values()) or None,
        discrete=list(actions.discrete.values()) or None,
    )
    from_parts.update()
    np.testing.assert_equal(dict(from_parts), dict(actions))


def test_submitted_actions_are_copied_and_array_rows_name_entities():
    actions, values = ActionMap(continuous_size=1), np.ones((2, 1), np.float32)
    actions.submit(np.array([[0, 1], [2, 3]], np.uint32), values)
    values[:] = 0
    actions.update()
    assert {k: v.tolist() for k, v in actions.items()} == {(0, 1): [1.0], (2, 3): [1.0]}


@pytest.mark.parametrize(
    ("entities", "parts", "error", "message"),
    [
        ([1], {"continuous": [[0]], "discrete": [[0, 0]]}, ValueError, r"\(1, 2\) but .* \(1, 1\)"),
        ([1], {"continuous": [[0, 0]]}, ValueError, r"discrete .* but received None"),
        ([1], {"continuous": [[0, 0]], "discrete": [[0, 2]]}, ValueError, "but received 2"),
        ([1], {"continuous": [[0, 0]], "discrete": [[0.5, 0]]}, ValueError, "but received 0.5"),
        ([1], {"actions": {"move": [[0, 0]]}}, ValueError, r"keys \['move', 'pick'\]"),
        ([1], {"actions": sampled(HYBRID, 2)[0]}, ValueError, r"\(1, 2\) but received \(2, 2\)"),
        ([1], {"actions": {}, "discrete": []}, ValueError, "received both"),
        ([1, 1], {"actions": sampled(HYBRID, 2)[0]}, ValueError, "2 distinct entities"),
        ("ab", {"actions": sampled(HYBRID, 2)[0]}, TypeError, "collection of entity ids"),
    ],
)
def test_a_refused_batch_changes_nothing(entities, parts, error, message):
    actions = ActionMap(HYBRID)
    with pytest.raises(error, match=message):
        actions.submit(entities, **parts)
    actions.update()
    assert not actions


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"continuous_size": -1},
        {"continuous_size": 2**40},
        {"discrete_branches": [2, 0]},
        {"space": HYBRID, "continuous_size": 2},
        {"space": Text(4)},
    ],
)
def test_a_map_needs_one_sound_description_of_its_actions(arguments):
    with pytest.raises((ValueError, TypeError), match=r"expected .* but received"):
        ActionMap(**arguments)


def test_routing_gives_each_live_agent_its_row_and_drops_the_dead():
    batch, rows = sampled(HYBRID, 3)
    routed = route_actions(HYBRID, "abc", batch, live={"a", "b"})
    np.testing.assert_equal(routed, {"a": rows[0], "b": rows[1]})
    batch["pick"][0] = 99
    routed = route_actions(HYBRID, "abc", batch, live={"b", "c"})
    np.testing.assert_equal(routed, {"b": rows[1], "c": rows[2]})


def test_only_entities_that_need_no_action_may_be_missing():
    space = Discrete(3, start=4)
    assert stack_actions(space, {"b": 6}, "ab", needed=[False, True]).tolist() == [4, 6]
    with pytest.raises(ValueError, match="expected an action for 'a'"):
        stack_actions(space, {"b": 6}, "ab")


def test_an_action_never_wraps_around_a_narrow_dtype():
    with pytest.raises(ValueError, match="int8 can hold but received 257"):
        stack_actions(MultiDiscrete([3], dtype=np.int8), {"a": [257]}, "a")


def test_a_map_made_from_sizes_fits_any_space_of_those_sizes():
    actions = ActionMap(continuous_size=2, discrete_branches=(3, 2))
    actions.submit(["a"], continuous=[[0.5, 1]], discrete=[[2, 1]])
    actions.update()
    stacked = stack_actions(HYBRID, actions, "a")
    np.testing.assert_equal(stacked, {"move": [[0.5, 1]], "pick": [[2, 1]]})
