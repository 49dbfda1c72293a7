"""Actions by entity id."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.spaces.actions import check_choices, copy_columns, from_vectors
from envloom.shared.spaces.leaves import Leaf, array_leaves, assemble, split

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
        space: spaces.Space | None = None,
        *,
        continuous_size: int = 0,
        discrete_branches: Sequence[int] = (),
    ) -> None:
        if space is None:
            space = _space_of_sizes(continuous_size, discrete_branches)
        elif continuous_size or len(discrete_branches):
            raise ValueError("expected a space or the sizes of its parts but received both")
        self._space = space
        self._parts = array_leaves(space)
        self._actions: dict[Hashable, list[Any]] = {}
        self._submitted: dict[Hashable, list[Any]] = {}

    @cached_property
    def _parts(self) -> list[Leaf]:  # a map that release 0.1.0 pickled comes without them
        return array_leaves(self._space)

    @property
    def space(self) -> spaces.Space:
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
        """Copy in an action for each of some entities, for the next ``update``.

        Of two calls that name one entity, the later wins.

        Args:
            entities: Their ids.
            actions: A row for each, in the space's batched structure.
            continuous: In place of ``actions``, their ``Box`` parts side by side: ``[n, size]``.
            discrete: In place of ``actions``, their choices side by side: ``[n, branches]``.

        Raises:
            ValueError: A size does not fit, or an id comes twice. Nothing has changed.
        """
        ids = _ids(entities)
        if actions is None:
            parts = from_vectors(self._parts, len(ids), continuous, discrete)
        elif continuous is None and discrete is None:
            parts = split(self._space, actions, "actions")
        else:
            raise ValueError("expected actions or their parts but received both")
        columns = copy_columns(self._parts, parts, len(ids))
        check_choices(self._parts, columns)
        rows = {entity: [column[row] for column in columns] for row, entity in enumerate(ids)}
        if len(rows) != len(ids):
            raise ValueError(f"expected {len(ids)} distinct entities but received {len(rows)}")
        self._submitted.update(rows)

    def update(self, terminated: Iterable[Hashable] = ()) -> None:
        """Remove the terminated entities, then overwrite those that acted; the rest stay.

        So an id that ended and acted again is kept. The submitted actions are used up: a
        second update does not apply them again.

        Args:
            terminated: The ids of the entities to remove.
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
        chosen = [i for i, leaf in enumerate(self._parts) if leaf.continuous == continuous]
        if not chosen:
            return {}
        dtype = None if continuous else np.int64
        return {
            entity: np.concatenate([values[i] for i in chosen], axis=None, dtype=dtype)
            for entity, values in self._actions.items()
        }


def _space_of_sizes(continuous_size: int, discrete_branches: Sequence[int]) -> spaces.Space:
    size, branches = operator.index(continuous_size), list(map(operator.index, discrete_branches))
    if not 0 <= size <= MAX_CONTINUOUS_SIZE:
        expected = f"a continuous_size from 0 to {MAX_CONTINUOUS_SIZE:,}"
        raise ValueError(f"expected {expected} but received {size}")
    if not all(0 < branch < 2**63 for branch in branches):
        raise ValueError(f"expected branch sizes from 1 to 2**63 - 1 but received {branches}")
    parts: dict[str, spaces.Space] = {}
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
