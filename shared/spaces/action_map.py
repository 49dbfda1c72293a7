"""Actions by entity id, and the way between those and a batch with a row per entity."""

import math
import operator
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import assemble

ArraySpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

MAX_CONTINUOUS_SIZE = 2**24


class ActionMap(Mapping[Any, Any]):
    """The latest action of each entity, as a read-only mapping from the entity's id.

    ``submit`` hands in a batch of actions, and ``update`` applies it. An id is anything
    hashable; ``Pool.step`` takes a map whose ids are ``(env_id, agent_id)``.

    Args:
        space: One entity's action space: a ``Box``, ``Discrete``, ``MultiDiscrete`` or
            ``MultiBinary``, or a ``Dict`` or ``Tuple`` of them.
        continuous_size: In place of a space, the length of the continuous vector (to 2**24).
        discrete_branches: In place of a space, the number of choices in each branch. With both
            parts, an action is a dict with the keys ``"continuous"`` and ``"discrete"``.

    >>> actions = ActionMap(continuous_size=2, discrete_branches=(3, 2))
    >>> actions.submit(["ant", "bee"], continuous=[[0, 1], [1, 0]], discrete=[[2, 0], [1, 1]])
    >>> actions.update()
    >>> actions.update(terminated=["ant"])
    >>> actions.discrete
    {'bee': array([1, 1])}
    """

    def __init__(
        self,
        space: spaces.Space[Any] | None = None,
        *,
        continuous_size: int = 0,
        discrete_branches: Sequence[int] = (),
    ) -> None:
        if space is None:
            space = _space_of_sizes(continuous_size, discrete_branches)
        elif continuous_size or len(discrete_branches):
            raise ValueError("expected a space or the sizes of its parts but received both")
        self._space = space
        self._leaves = action_leaves(space)
        self._actions: dict[Hashable, list[Any]] = {}
        self._submitted: dict[Hashable, list[Any]] = {}

    @property
    def space(self) -> spaces.Space[Any]:
        """One entity's action space."""
        return self._space

    @property
    def continuous(self) -> dict[Any, np.ndarray]:
        """Each entity's ``Box`` parts as one vector; empty if the space has none."""
        return self._vectors(continuous=True)

    @property
    def discrete(self) -> dict[Any, np.ndarray]:
        """Each entity's choices as one vector, an entry per branch; empty if there are none."""
        return self._vectors(continuous=False)

    def submit(
        self,
        entities: Iterable[Hashable],
        actions: Any = None,
        *,
        continuous: Any = None,
        discrete: Any = None,
    ) -> None:
        """Copy in a row of actions per entity, for the next ``update``.

        Give ``actions`` in the space's batched structure, or its parts side by side as
        ``continuous`` ``[n, size]`` and ``discrete`` ``[n, branches]``. A refused call changes
        nothing. Of two calls that name one entity, the later wins.
        """
        ids = _ids(entities)
        if actions is None:
            actions = self._from_vectors(len(ids), continuous, discrete)
        elif continuous is not None or discrete is not None:
            raise ValueError("expected actions or their parts but received both")
        columns = action_columns(self._space, actions, len(ids))
        for leaf, column in zip(self._leaves, columns, strict=True):
            _check_choices(leaf, column)
        rows = {entity: [column[row] for column in columns] for row, entity in enumerate(ids)}
        if len(rows) != len(ids):
            raise ValueError(f"expected {len(ids)} distinct entities but received {len(rows)}")
        self._submitted.update(rows)

    def update(self, terminated: Iterable[Hashable] = ()) -> None:
        """Remove the terminated entities, then overwrite those that acted; the rest stay.

        So an id that ended and acted again is kept. The submitted actions are used up: a
        second update does not apply them again.
        """
        for entity in set(_ids(terminated)):
            self._actions.pop(entity, None)
        self._actions.update(self._submitted)
        self._submitted = {}

    def __getitem__(self, entity: Hashable) -> Any:
        return assemble(self._space, self._actions[entity])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._actions)

    def __len__(self) -> int:
        return len(self._actions)

    def __repr__(self) -> str:
        return f"<ActionMap of {len(self)} entities in {self._space}>"

    def _vectors(self, *, continuous: bool) -> dict[Any, np.ndarray]:
        chosen = [i for i, leaf in enumerate(self._leaves) if _is_box(leaf) == continuous]
        if not chosen:
            return {}
        dtype = None if continuous else np.int64
        return {
            entity: np.concatenate([values[i] for i in chosen], axis=None, dtype=dtype)
            for entity, values in self._actions.items()
        }

    def _from_vectors(self, rows: int, continuous: Any, discrete: Any) -> Any:
        pieces = {}
        for name, is_box, given in ("continuous", True, continuous), ("discrete", False, discrete):
            sizes = [math.prod(_shape(leaf)) for leaf in self._leaves if _is_box(leaf) == is_box]
            expected = (rows, sum(sizes))
            array = np.empty((rows, 0)) if given is None else np.asarray(given)
            if array.shape != expected and (rows or array.size):
                raise ValueError(
                    f"expected {name} actions of shape {expected} "
                    f"but received {None if given is None else array.shape}"
                )
            pieces[is_box] = iter(np.split(array.reshape(expected), np.cumsum(sizes), axis=1))
        columns = (
            next(pieces[_is_box(leaf)]).reshape(rows, *_shape(leaf)) for leaf in self._leaves
        )
        return assemble(self._space, columns)


def route_actions(
    action_map: ActionMap, entities: Sequence[Hashable], actions: Any, live: Container[Hashable]
) -> dict[Any, Any]:
    """Update the map from a batch with a row per possible entity; return the live ones' actions.

    The others are dropped. Values are not checked against the space's range: that is for the
    env or its mask to judge, and the rows of the dead may hold anything.
    """
    columns = action_columns(action_map.space, actions, len(entities))
    action_map._submitted = {
        entity: [column[row] for column in columns]
        for row, entity in enumerate(entities)
        if entity in live
    }
    action_map.update(terminated=[entity for entity in action_map if entity not in live])
    return dict(action_map)


def stack_actions(
    space: spaces.Space[Any],
    actions: Mapping[Any, Any],
    entities: Sequence[Hashable],
    needed: Sequence[bool] | np.ndarray | None = None,
) -> Any:
    """A map of actions as a batch in the structure of ``space``, with a row per entity.

    An entity may be missing from the map where ``needed`` is false; its row holds the space's
    first action. Entries for other entities are ignored.
    """
    if isinstance(actions, ActionMap) and actions.space is not space and actions.space != space:
        actions = _recast(actions, space)
    leaves = action_leaves(space)
    columns = [np.full((len(entities), *_shape(x)), _first_action(x), x.dtype) for x in leaves]
    for row, entity in enumerate(entities):
        if entity in actions:
            values = _split(space, actions[entity])
            for leaf, column, value in zip(leaves, columns, values, strict=True):
                column[row] = _cast(leaf, value, _shape(leaf))
        elif needed is None or needed[row]:
            raise ValueError(f"expected an action for {entity!r} but received none")
    return assemble(space, columns)


def action_leaves(space: spaces.Space[Any]) -> list[ArraySpace]:
    """The array-valued spaces inside ``space``, in its order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return [leaf for child in children for leaf in action_leaves(child)]
    if isinstance(space, ArraySpace):
        return [space]
    raise TypeError(
        "expected a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of "
        f"them, but received {type(space).__name__}"
    )


def action_columns(space: spaces.Space[Any], actions: Any, rows: int) -> list[np.ndarray]:
    """A batch of actions as a new array per leaf of ``space``, checked for shape and dtype."""
    pairs = zip(action_leaves(space), _split(space, actions), strict=True)
    return [_cast(leaf, value, (rows, *_shape(leaf))) for leaf, value in pairs]


def _split(space: spaces.Space[Any], value: Any) -> list[Any]:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            received = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"expected actions with keys {list(space)} but received {received}")
        return [part for key, child in space.spaces.items() for part in _split(child, value[key])]
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            received_parts = len(value) if isinstance(value, tuple | list) else type(value).__name__
            raise ValueError(
                f"expected a tuple of {len(space)} action parts but received {received_parts}"
            )
        return [part for pair in zip(space.spaces, value, strict=True) for part in _split(*pair)]
    return [value]


def _cast(leaf: ArraySpace, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    dtype = np.dtype(leaf.dtype)
    if isinstance(value, list) and not value and shape[:1] == (0,):
        return np.empty(shape, dtype)
    return np.array(exact_array(value, dtype, shape, "actions"), dtype)


def _check_choices(leaf: ArraySpace, column: np.ndarray) -> None:
    if isinstance(leaf, spaces.Box):
        return
    first = np.asarray(_first_action(leaf), np.int64)
    count = 2 if isinstance(leaf, spaces.MultiBinary) else _choice_counts(leaf)
    outside = (column < first) | (column >= first + count)
    if outside.any():
        raise ValueError(f"expected actions in {leaf} but received {column[outside][0]}")


def _choice_counts(leaf: spaces.Discrete | spaces.MultiDiscrete) -> Any:
    return leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec


def _first_action(leaf: ArraySpace) -> Any:
    if isinstance(leaf, spaces.Box):
        return np.clip(np.zeros_like(leaf.low), leaf.low, leaf.high)
    return 0 if isinstance(leaf, spaces.MultiBinary) else leaf.start


def _recast(actions: ActionMap, space: spaces.Space[Any]) -> ActionMap:
    """The same vectors in another space: a map made from sizes does not know the env's keys."""
    recast = ActionMap(space)
    recast.submit(
        actions,
        continuous=list(actions.continuous.values()) or None,
        discrete=list(actions.discrete.values()) or None,
    )
    recast.update()
    return recast


def _space_of_sizes(continuous_size: int, discrete_branches: Sequence[int]) -> spaces.Space[Any]:
    size, branches = operator.index(continuous_size), list(map(operator.index, discrete_branches))
    if not 0 <= size <= MAX_CONTINUOUS_SIZE:
        raise ValueError(
            f"expected a continuous_size from 0 to {MAX_CONTINUOUS_SIZE:,} but received {size}"
        )
    if not all(0 < branch < 2**63 for branch in branches):
        raise ValueError(f"expected branch sizes from 1 to 2**63 - 1 but received {branches}")
    parts: dict[str, spaces.Space[Any]] = {}
    if size:
        parts["continuous"] = spaces.Box(-np.inf, np.inf, (size,), np.float32)
    if branches:
        parts["discrete"] = spaces.MultiDiscrete(branches)
    if not parts:
        raise ValueError("expected a space, continuous_size or discrete_branches but received none")
    return spaces.Dict(parts) if len(parts) == 2 else parts.popitem()[1]


def _ids(entities: Iterable[Hashable]) -> list[Any]:
    if isinstance(entities, str | bytes):
        raise TypeError(f"expected a collection of entity ids but received the id {entities!r:.80}")
    if isinstance(entities, np.ndarray):
        # The rows of a 2-D array are ids of several parts, such as (env_id, agent_id).
        return list(map(tuple, entities.tolist())) if entities.ndim == 2 else entities.tolist()
    return list(entities)


def _is_box(leaf: ArraySpace) -> bool:
    return isinstance(leaf, spaces.Box)


def _shape(leaf: ArraySpace) -> tuple[int, ...]:
    return leaf.shape or ()
