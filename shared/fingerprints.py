"""Stable 64-bit hashes: the same in every process, run and release."""

import struct

from blake3 import blake3

_PANIC = struct.Struct("<IIQIB")
_EPISODE = struct.Struct("<QII")


def hash_bytes(data: bytes) -> int:
    """The first 8 bytes of the BLAKE3 digest of ``data``, as a little-endian integer."""
    return int.from_bytes(blake3(data).digest(8), "little")


def panic_fingerprint(
    env_id: int, episode_index: int, episode_seed: int, decision_id: int, code: int
) -> int:
    """Name one occurrence of a fault: ``hash_bytes`` of the five as u32, u32, u64, u32, u8."""
    fields = (env_id, episode_index, episode_seed, decision_id, code)
    try:
        return hash_bytes(_PANIC.pack(*fields))
    except struct.error:
        expected = "integers that fit u32, u32, u64, u32 and u8"
        raise ValueError(f"expected {expected} but received {fields}") from None


def episode_seed(seed: int, env_id: int, episode_index: int) -> int:
    """Returns the 32-bit seed of an episode in a pool that seeds every episode."""
    return hash_bytes(_EPISODE.pack(seed, env_id, episode_index)) & 0xFFFF_FFFF


def seed_after_a_fault(seed: int, env_id: int, episode_index: int) -> int:
    """Returns one that nobody has asked for, and that so must fit a C int, as SUMO needs.

    It leaves room for a vector env to add the index of each of its envs.
    """
    return episode_seed(seed, env_id, episode_index) % (2**31 - 2**24)
