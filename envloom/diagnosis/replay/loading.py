"""The captured state in a report's anchor, and how much of it a replay loads."""

import enum
import pickle
from collections.abc import Callable

import msgspec

from envloom.server.instances.builder import WEISS
from envloom.shared.env_state import EnvState
from envloom.shared.faults.episode import Anchor
from envloom.shared.recipe import Recipe


class Loading(str, enum.Enum):
    CHANGED = "changed"  # what was still as built stays as today's code builds it
    ALL = "all"  # for a constructor that draws at random
    NOTHING = "nothing"  # for an env that the state no longer fits


def state_in(anchor: bytes, recipe: Recipe) -> EnvState | None:
    """Unpickles the anchor, but not the state."""
    state, _ = _take_out(anchor, recipe)
    return EnvState.unpack(state) if state else None


def anchor_for(loading: Loading, anchor: bytes, recipe: Recipe) -> bytes:
    state, put_back = _take_out(anchor, recipe)
    if not state or loading is Loading.ALL:
        return anchor
    if loading is Loading.NOTHING:
        return put_back(None)
    return put_back(msgspec.structs.replace(EnvState.unpack(state), changes_only=True).pack())


def _take_out(
    packed: bytes, recipe: Recipe
) -> tuple[bytes | None, Callable[[bytes | None], bytes]]:
    """The state, and a function that gives the anchor with another in its place."""
    if recipe.name == WEISS and not recipe.makers:
        return None, lambda _: packed
    history = pickle.loads(packed)
    if not isinstance(history, dict):
        anchor = Anchor.unpack(packed)
        bare = packed if anchor.midway else anchor._replace(state=None, lead_in=()).pack()
        return anchor.state, lambda state: anchor._replace(state=state).pack() if state else bare
    reset, pickled, *rest = pickle.loads(history["anchors"][0])

    def put_back(state: bytes | None) -> bytes:
        if not (state or reset):  # its steps go on from the state alone
            return packed
        return pickle.dumps(
            {**history, "anchors": [pickle.dumps((reset, pickled, state, *rest[1:]))]}
        )

    return rest[0] if rest else None, put_back
