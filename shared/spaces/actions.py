"""Reading a learner's actions, in each form that they may take, as a column per leaf."""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import Leaf, array_leaves, assemble, leaves_of, split
from envloom.shared.spaces.spec import Spec


def read_actions(
    spec: Spec, actions: Any, env_ids: Sequence[int], needed: np.ndarray | None
) -> list[Any]:
    """All that ``Pool.step`` takes, checked: for each leaf, an array or a list with every row's.

    ``needed`` marks the rows that a map by entity may not leave out; None means all.
    """
    space, agents = spec.action_space, len(spec.agents) or 1
    if is_by_entity(space, actions):
        entities: Sequence[Hashable] = env_ids
        if spec.agents or any(isinstance(key, tuple) for key in actions):
            entities = [(env, agent) for env in env_ids for agent in range(agents)]
        actions = stack_actions(space, actions, entities, needed)
    elif isinstance(space, spaces.Tuple):  # a list is then its parts, not its rows
        if hasattr(actions, "__len__") and len(actions) != len(space):
            expected = f"a tuple of {len(space)} batched parts"
            raise ValueError(f"actions: expected {expected} but received {len(actions)}")
    elif isinstance(space, spaces.Dict):
        if isinstance(actions, list | tuple):
            actions = from_rows(spec, actions)
        elif isinstance(actions, Mapping) and len(actions) > len(space):
            expected = f"the keys {list(space)}"
            raise ValueError(f"actions: expected {expected} but received {list(actions)}")
    rows = len(env_ids) * agents
    return [_column(leaf, leaf.pick(actions, "actions"), rows) for leaf in spec.action_leaves]


def is_by_entity(space: Space, actions: Any) -> bool:
    """Whether this is a map whose keys name entities, and not the parts of a Dict space."""
    if not isinstance(actions, Mapping):
        return False
    if hasattr(actions, "space"):  # an ActionMap
        return True
    if isinstance(space, spaces.Dict) and (not space or any(x in space.spaces for x in actions)):
        return False
    return not any(isinstance(key, str) for key in actions)


def from_rows(spec: Spec, rows: Sequence[Any]) -> Any:
    """Each row's whole action in turn, as a batch in the structure of the space."""
    parts = ([leaf.pick(action, "action") for action in rows] for leaf in spec.action_leaves)
    return assemble(spec.action_space, parts)


def stack_actions(
    space: Space, actions: Any, entities: Sequence[Hashable], needed: np.ndarray | None = None
) -> Any:
    """A map of actions as a batch in the structure of ``space``, with a row per entity.

    An entity may be missing from the map where ``needed`` is false; its row holds the space's
    first action. Entries for other entities are ignored.
    """
    leaves, own_space = leaves_of(space), getattr(actions, "space", space)
    if own_space is not space and own_space != space:
        # An ActionMap made from sizes does not know the env's keys, but its vectors may fit.
        leaves = array_leaves(space)
        vectors = (list(part.values()) or None for part in (actions.continuous, actions.discrete))
        given = copy_columns(leaves, from_vectors(leaves, len(actions), *vectors), len(actions))
        check_choices(leaves, given)
        actions = {x: assemble(space, (c[row] for c in given)) for row, x in enumerate(actions)}
    rows = len(entities)
    columns: list[Any] = [
        [None] * rows if x.opaque else np.full((rows, *x.shape), _first_action(x.space), x.dtype)
        for x in leaves
    ]
    for row, entity in enumerate(entities):
        if entity in actions:
            values = split(space, actions[entity], "actions")
            for leaf, column, value in zip(leaves, columns, values, strict=True):
                column[row] = (
                    value if leaf.opaque else exact_array(value, leaf.dtype, leaf.shape, "actions")
                )
        elif needed is None or needed[row]:
            raise ValueError(f"expected an action for {entity!r} but received none")
    return assemble(space, columns)


def route_actions(
    space: Space, entities: Sequence[Hashable], actions: Any, live: Container[Hashable]
) -> dict[Any, Any]:
    """The reverse of ``stack_actions``: a copy of each live entity's row.

    Values are not checked against the space's range: that is for the env or its mask to judge,
    and the rows of the dead may hold anything.
    """
    columns = copy_columns(array_leaves(space), split(space, actions, "actions"), len(entities))
    rows = ((row, entity) for row, entity in enumerate(entities) if entity in live)
    return {entity: assemble(space, [x[row] for x in columns]) for row, entity in rows}


def from_vectors(leaves: list[Leaf], rows: int, continuous: Any, discrete: Any) -> list[np.ndarray]:
    """Each leaf's part, from the ``Box`` parts side by side and the others side by side."""
    pieces = {}
    for name, is_box, given in ("continuous", True, continuous), ("discrete", False, discrete):
        sizes = [math.prod(leaf.shape) for leaf in leaves if leaf.continuous == is_box]
        expected = (rows, sum(sizes))
        array = np.empty((rows, 0)) if given is None else np.asarray(given)
        if array.shape != expected and (rows or array.size):
            shape = None if given is None else array.shape
            raise ValueError(f"expected {name} actions of shape {expected} but received {shape}")
        pieces[is_box] = iter(np.split(array.reshape(expected), np.cumsum(sizes), axis=1))
    return [next(pieces[leaf.continuous]).reshape(rows, *leaf.shape) for leaf in leaves]


def copy_columns(leaves: list[Leaf], parts: list[Any], rows: int) -> list[np.ndarray]:
    """Each leaf's part as a new array of the leaf's own dtype."""
    pairs = zip(leaves, parts, strict=True)
    return [np.array(_column(leaf, part, rows), leaf.dtype) for leaf, part in pairs]


def check_choices(leaves: list[Leaf], columns: list[np.ndarray]) -> None:
    for leaf, column in zip(leaves, columns, strict=True):
        if not leaf.continuous:
            space = leaf.space
            first = np.asarray(_first_action(space), np.int64)
            count = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
            outside = (column < first) | (column >= first + count)
            if outside.any():
                raise ValueError(f"expected actions in {space} but received {column[outside][0]}")


def _first_action(space: Space) -> np.ndarray | int:
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros_like(space.low), space.low, space.high)
    return getattr(space, "start", 0)


def _column(leaf: Leaf, values: Any, rows: int) -> Any:
    what = leaf.label("actions")
    if not leaf.opaque:
        if not rows and isinstance(values, list) and not values:
            return np.empty((0, *leaf.shape), leaf.dtype)
        return exact_array(values, leaf.dtype, (rows, *leaf.shape), what)
    if not isinstance(values, (list, tuple, np.ndarray)):
        raise TypeError(f"{what}: expected a list of {rows} actions but received {values!r:.80}")
    if len(values) != rows:
        raise ValueError(f"{what}: expected {rows} actions but received {len(values)}")
    return values
