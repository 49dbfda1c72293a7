"""The global generators are those of a whole process: of random, NumPy and torch.

Emitted tests carry a copy of this source, so it imports nothing of envloom.
"""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class GlobalGenerator(NamedTuple):
    """These are the calls that one of them takes."""

    name: str
    save: Callable[[], Any]
    put_back: Callable[[Any], object]
    seed: Callable[[int], object]
    position: Callable[[], object]  # a value to compare, which any draw changes


def _numpy_position() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


_ALWAYS = (
    GlobalGenerator("random", random.getstate, random.setstate, random.seed, random.getstate),
    GlobalGenerator(
        "np.random", np.random.get_state, np.random.set_state, np.random.seed, _numpy_position
    ),
)


def global_generators() -> list[GlobalGenerator]:
    """Lists them, with torch's only if that has been imported."""
    if (torch := sys.modules.get("torch")) is None:
        return list(_ALWAYS)
    own = torch.default_generator
    of_torch = GlobalGenerator(
        "torch",
        lambda: own.get_state().numpy(),
        lambda state: own.set_state(torch.from_numpy(state)),
        own.manual_seed,
        lambda: own.get_state().numpy().tobytes(),
    )
    return [*_ALWAYS, of_torch]


def seed_all(seed: int) -> None:
    for generator in global_generators():
        generator.seed(seed)


def saved() -> bytes:
    """Returns their states, as equal bytes for equal states. Files hold these bytes."""
    return pickle.dumps(tuple(generator.save() for generator in global_generators()))


def put_back(states: bytes) -> None:
    """Takes what ``saved`` returned, or a pickled seed."""
    if isinstance(loaded := pickle.loads(states), int):
        seed_all(loaded)
        return
    for generator, state in zip(global_generators(), loaded, strict=False):
        if state is not None:
            generator.put_back(state)
