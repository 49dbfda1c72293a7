"""The global generators are those that all envs of a process share: of random, NumPy and torch."""

import pickle
import random
import sys

import numpy as np


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def saved() -> bytes:
    """Returns their states, as equal bytes for equal states. Files hold these bytes."""
    torch = sys.modules.get("torch")
    of_torch = torch.get_rng_state().numpy() if torch else None
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def put_back(states: bytes) -> None:
    of_random, of_numpy, of_torch = pickle.loads(states)
    random.setstate(of_random)
    np.random.set_state(of_numpy)
    if of_torch is not None and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.from_numpy(of_torch))
