"""Stores rewards that are vectors. The plain fields hold their sums, which spares the hot path."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np

from envloom.server.slots.rows import Rows
from envloom.shared.memory.fields import Phase
from envloom.shared.spaces.casting import exact_array

_FLOAT64 = np.dtype(np.float64)


def store_vector(out: Rows, i: int, reward: Any) -> float:
    """Returns the sum. The checksum gets the vector, since the journal holds only that sum."""
    target = out.fields["vector.rewards64"]
    target[i] = exact_array(reward, _FLOAT64, target.shape[1:], "reward")
    out.checksum[i] = crc32(target[i], out.checksum[i])
    return float(_sums(target[i : i + 1])[0])


def store_vectors(out: Rows, rewards: Any) -> np.ndarray:
    target = out.fields["vector.rewards64"]
    target[...] = exact_array(rewards, _FLOAT64, target.shape, "rewards")
    return _sums(target)


def sums_of(rewards: Any) -> np.ndarray:
    """Returns what the plain field holds for each row of rewards of any shape."""
    rewards = np.asarray(rewards, np.float64)
    return rewards if rewards.ndim == 1 else _sums(rewards)


def _sums(vectors: np.ndarray) -> np.ndarray:
    """Sums each row. One with a component that is no float32 is not finite, and so is refused."""
    flat = np.ascontiguousarray(vectors).reshape(len(vectors), -1)
    with np.errstate(all="ignore"):
        return flat.sum(axis=1) + 0 * flat.astype(np.float32).sum(axis=1, dtype=np.float64)


def with_vectors(account: Callable[[], bool], before: Rows, out: Rows) -> bool:
    """Does ``account``, and counts the vectors too."""
    rewards, returns = out.fields["vector.rewards64"], out.fields["vector.episode_return"]
    fresh = before.phases == Phase.FRESH
    with np.errstate(all="ignore"):
        np.add(before.fields["vector.episode_return"], rewards, returns)
        returns[fresh], out.fields["vector.rewards"][...] = rewards[fresh], rewards
    return account()
